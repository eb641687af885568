"""Writing a GGUF file without holding more than a few rows of it in memory."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from app.errors import UserError
from app.formats.tensors import Floats
from app.progress import Progress

F32, F16, BF16 = GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16
_DTYPES: dict[GGMLQuantizationType, Any] = {
    F32: np.float32,
    F16: np.float16,
    BF16: ml_dtypes.bfloat16,
}


@dataclass(frozen=True)
class TensorPlan:
    """A tensor to write. `chunks` is called when its turn comes, and yields its rows in order."""

    name: str
    shape: tuple[int, ...]
    kind: GGMLQuantizationType
    chunks: Callable[[], Iterable[Floats]]

    @classmethod
    def of(cls, name: str, values: Floats) -> "TensorPlan":
        return cls(name, values.shape, F32, lambda: [values])

    @property
    def size(self) -> int:
        return math.prod(self.shape) * int(np.dtype(_DTYPES[self.kind]).itemsize)


def write_gguf(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Sequence[TensorPlan],
    progress: Progress,
    label: str,
) -> None:
    alignment = _write_header(path, architecture, metadata, tensors)
    done, total = 0, sum(tensor.size for tensor in tensors)
    with path.open("ab") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % alignment))
            for chunk in tensor.chunks():
                progress.check()
                done += file.write(_stored(chunk, tensor).tobytes())
                progress.report(label, done, total)
        file.write(bytes(-file.tell() % alignment))


def _write_header(
    path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Sequence[TensorPlan]
) -> int:
    writer = GGUFWriter(path, architecture)
    try:
        for key, value in metadata.items():
            # llama.cpp wants its counts and ids unsigned; the package would make them signed.
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for tensor in tensors:
            dtype = np.dtype(_DTYPES[tensor.kind])
            writer.add_tensor_info(tensor.name, tensor.shape, dtype, tensor.size, tensor.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    return int(writer.data_alignment)


def _stored(chunk: Floats, tensor: TensorPlan) -> np.ndarray:
    peak = max(float(chunk.max()), -float(chunk.min()))
    if not math.isfinite(peak):
        raise UserError(f"{tensor.name} holds NaN or infinite values, so the weights are broken.")
    if tensor.kind == F16 and peak > float(np.finfo(np.float16).max):
        raise UserError(f"{tensor.name} has values too large for f16. Import it as bf16 instead.")
    return chunk.astype(_DTYPES[tensor.kind], copy=False)
