"""Writing an adapter as the GGUF that the engine loads on one base."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from app.adapters.lora import Lora, Pair
from app.formats.gguf_file import Gguf
from app.formats.gguf_writer import F32, TensorPlan, write_gguf
from app.formats.tensor_names import EMBEDDING, has_interleaved_rows, interleave_rows
from app.formats.tensors import Floats
from app.progress import Progress

# llama.cpp has one alpha for a whole file. At 0 it applies none, so each scale goes into its B.
_METADATA = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 0.0}


def write_for_engine(lora: Lora, base: Gguf, path: Path, progress: Progress) -> None:
    plans = [plan for item in lora.pairs.items() for plan in _plans(*item, lora, base)]
    write_gguf(path, base.architecture, _METADATA, plans, progress, "Preparing the adapter")


def _plans(module: str, pair: Pair, lora: Lora, base: Gguf) -> Iterator[TensorPlan]:
    def scaled_b() -> list[Floats]:
        with np.errstate(over="ignore"):  # The writer refuses what is not finite.
            b = pair.b.rows() * np.float32(pair.scale)
        if lora.architecture is None and has_interleaved_rows(base.architecture, module):
            heads = base.number("attention.head_count")
            if module.endswith("attn_k"):
                heads = base.number("attention.head_count_kv", heads)
            b = interleave_rows(b, len(b) // heads)
        return [b]

    a = pair.a.transposed() if module == EMBEDDING else pair.a
    yield TensorPlan(f"{module}.weight.lora_a", a.shape, F32, lambda: [a.rows()])
    yield TensorPlan(f"{module}.weight.lora_b", pair.b.shape, F32, scaled_b)
