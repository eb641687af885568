"""The checks that read the base's vocabulary and weights, made once for each adapter and model."""

import math

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, TokenType

from app.adapters.facts import Dialect
from app.adapters.lora import Lora, refusal
from app.formats.gguf_file import Gguf, GgufTensor
from app.formats.tensor_names import EMBEDDING
from app.formats.tensors import Floats, StoredTensor, row_ranges
from app.progress import Progress
from app.wording import some_of

# Rounding to a grid leaves an error of 0.29 steps. Block scales are rounded too, hence the margin.
_ROUNDING_STEPS = 0.5
_FLOAT_PRECISION = 2.0**-8  # that of bf16, which either copy may have passed through


def verify(lora: Lora, dialect: Dialect, base: Gguf, progress: Progress) -> None:
    """Refuse an adapter that brings tokens or whole weights that the base does not have."""
    table = base.tensors[f"{EMBEDDING}.weight"]
    reasons = _token_objections(lora, dialect, base, table.shape[0])
    for name, saved in lora.saved.items():
        # Trainers save the embedding and head after a resize, whether they trained them or not.
        if not is_unchanged(saved, base.tensors.get(name, table), progress):
            reasons.append(f"it brings its own {name}, which differs from this model's")
    if reasons:
        raise refusal(reasons)


def _token_objections(lora: Lora, dialect: Dialect, base: Gguf, size: int) -> list[str]:
    if not dialect.added:
        return []
    texts, kinds = base.array("tokenizer.ggml.tokens"), base.array("tokenizer.ggml.token_type")
    foreign = [
        token.text
        for token in dialect.added
        if token.id < min(len(texts), len(kinds))
        and kinds[token.id] in (TokenType.NORMAL, TokenType.BYTE)
        and texts[token.id] != token.text
    ]
    if foreign:
        return [f"it has another tokenizer than this model, which lacks {some_of(foreign)}"]
    has_rows = max((saved.shape[0] for saved in lora.saved.values()), default=0)
    needed = [
        token.text
        for token in dialect.added
        if token.id >= size
        and (
            token.text in (dialect.template or "")
            or token.text in (dialect.named.get("eos"), dialect.named.get("bos"))
            or (token.id < has_rows and token.text != dialect.named.get("pad"))
        )
    ]
    return [f"it adds tokens to the vocabulary ({some_of(needed)})"] if needed else []


def is_unchanged(saved: StoredTensor, base: GgufTensor, progress: Progress) -> bool:
    """Say whether each row that both have is the base's, to within the base's own rounding."""
    if saved.shape[1:] != base.shape[1:]:
        return False
    shape = (min(saved.shape[0], base.shape[0]), *base.shape[1:])
    for start, stop in row_ranges(shape):
        progress.check()
        progress.report("Comparing the adapter with its base", start, shape[0])
        original = base.rows(start, stop)
        error = _rms(saved.rows(start, stop) - original)
        if not (error <= _rounding(original, base.kind) + 1e-7).all():
            return False
    return True


def _rms(rows: Floats) -> Floats:
    return np.asarray(np.sqrt(np.square(rows).mean(axis=1)))


def _rounding(rows: Floats, kind: int) -> Floats:
    """Return the error that storing each row in this type may have caused."""
    block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
    if block == 1:
        return _FLOAT_PRECISION * _rms(rows)
    bits = math.floor(8 * block_bytes / block) - (GGMLQuantizationType(kind).name.endswith("_1"))
    steps = np.abs(rows).reshape(len(rows), -1, block).max(axis=2) / 2 ** (bits - 1)
    return np.asarray(_ROUNDING_STEPS * _rms(steps) + _FLOAT_PRECISION * _rms(rows))
