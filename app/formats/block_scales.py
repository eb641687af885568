"""Multiplying the rows of a quantized tensor without quantizing it again.

Each value in a block is a small integer times the block's f16 scale, less an f16 minimum in some
types. Multiplying those two fields multiplies every value.
"""

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from app.formats.tensors import Floats

# Where the f16 fields lie in a block, in bytes.
_FIELDS = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ1_S"), (0,)),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}
SCALABLE = {int(GGMLQuantizationType[name]): fields for name, fields in _FIELDS.items()}


def scale_rows(raw: np.ndarray, kind: int, factors: Floats) -> np.ndarray:
    """Return a copy of `raw`, which is [rows, bytes]. Raises OverflowError past f16's range."""
    block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(kind)][1]
    blocks = raw.reshape(len(raw), -1, block_bytes).copy()
    for offset in SCALABLE[kind]:
        field = blocks[:, :, offset : offset + 2].view("<f2")
        with np.errstate(over="ignore", invalid="ignore"):
            field[...] = field * factors[:, None, None]
        if not np.isfinite(field).all():
            raise OverflowError
    return blocks.reshape(raw.shape)
