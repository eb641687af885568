"""Importing a safetensors checkpoint as a GGUF, a few rows at a time."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from app.engine.client import quantize
from app.errors import UserError
from app.files import check_room, find_file, read_json
from app.formats.gguf_writer import BF16, F16, F32, TensorPlan, write_gguf
from app.formats.safetensors_file import read_safetensors
from app.formats.tensor_names import (
    EMBEDDING,
    HEAD,
    gguf_module,
    has_interleaved_rows,
    in_architecture,
    interleave_rows,
    is_loaded,
    norm_offset,
)
from app.formats.tensors import FLOAT_TYPES, Floats, StoredTensor
from app.models import quants
from app.models.checkpoint_config import Layout, read_layout
from app.models.checkpoint_vocab import vocabulary_metadata
from app.progress import Progress
from app.wording import some_of

INDEX = "model.safetensors.index.json"
_KINDS = {"f32": F32, "f16": F16, "bf16": BF16}
_OUTSIDE_LAYERS = (EMBEDDING, HEAD, "output_norm")


def weight_names(index: Path | None, present: list[str]) -> list[str]:
    """Choose the weight files among those `present`, going by the index if there is one."""
    if whole := [name for name in present if name.lower() == "model.safetensors"]:
        return whole
    if index is None:
        found = sorted(name for name in present if name.lower().endswith(".safetensors"))
        if not found:
            raise UserError(
                "This checkpoint has no .safetensors weights. "
                "Save it with safetensors, or add a GGUF of the model."
            )
        return found
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise UserError(f"{index.name} lists no weights. Download it again.")
    names = sorted(set(map(str, places.values())))
    if missing := [name for name in names if name not in present]:
        raise UserError(f"This checkpoint is missing {some_of(missing)}. Download the rest of it.")
    return names


def import_checkpoint(
    folder: Path, target: Path, name: str, quant: str | None, progress: Progress
) -> None:
    """Write `target`, and scratch files beside it."""
    progress.report("Reading the checkpoint")
    config = read_json(find_file(folder, "config.json") or folder / "config.json")
    layout = read_layout(config)
    files = weight_names(find_file(folder, INDEX), [path.name for path in folder.iterdir()])
    stored = {key: t for file in files for key, t in read_safetensors(folder / file).items()}
    tensors = _matched(stored, layout)
    metadata = layout.metadata | vocabulary_metadata(folder, config, layout.shapes[EMBEDDING][0])

    quant = quant or quants.for_import(sum(math.prod(t.shape) for t in tensors.values()))
    # On the way to a quantized file the weights keep their own type, so they are rounded once.
    own_type = tensors["blk.0.ffn_down.weight"].dtype.lower()
    storage = quant if quant in _KINDS else own_type if own_type in _KINDS else "f32"
    plans = [_plan(key, tensor, layout, storage) for key, tensor in tensors.items()]
    if layout.rope_factors is not None:
        plans.append(TensorPlan.of("rope_freqs.weight", layout.rope_factors))
    size = sum(plan.size for plan in plans)
    check_room(target.parent, size if quant == storage else int(size * 1.55))

    metadata |= {"general.type": "model", "general.name": name}
    metadata["general.file_type"] = quants.file_type(storage)
    whole = target if quant == storage else target.with_suffix(".unquantized")
    write_gguf(whole, layout.architecture, metadata, plans, progress, "Converting")
    if whole != target:
        quantize(whole, target, quants.file_type(quant), progress)
        whole.unlink()


def _matched(stored: dict[str, StoredTensor], layout: Layout) -> dict[str, StoredTensor]:
    """Rename the tensors, and check that they are exactly those that the config calls for."""
    if layout.layers > len(stored):
        raise UserError("This checkpoint is missing most of its weights. Download the rest of it.")
    inside = [kind for kind in layout.shapes if kind not in _OUTSIDE_LAYERS]
    expected = {kind: layout.shapes[kind] for kind in _OUTSIDE_LAYERS}
    expected |= {f"blk.{i}.{k}": layout.shapes[k] for i in range(layout.layers) for k in inside}
    tensors = {}
    for name, tensor in stored.items():
        if name.endswith("rotary_emb.inv_freq"):
            continue  # A table that follows from the config.
        path, _, part = name.rpartition(".")
        module = in_architecture(layout.architecture, gguf_module(path) or "")
        if module not in expected or part not in ("weight", "bias"):
            raise UserError(
                f"This checkpoint has a tensor, {name}, that its architecture has no place for. "
                "Add a GGUF of this model instead."
            )
        shape = expected[module] if part == "weight" else expected[module][:1]
        if tensor.shape != shape or tensor.dtype not in FLOAT_TYPES:
            raise UserError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, where config.json calls for "
                f"floating-point {list(shape)}. The files do not belong together, or are quantized."
            )
        tensors[f"{module}.{part}"] = tensor
    if layout.tied:
        del expected[HEAD]
        _drop_copied_head(tensors)
    if unread := [name for name in tensors if not is_loaded(layout.architecture, name)]:
        raise UserError(
            f"This checkpoint has {some_of(unread)}, which llama.cpp does not apply in the "
            f"{layout.architecture} architecture. It cannot be run as it was trained."
        )
    if missing := [module for module in expected if f"{module}.weight" not in tensors]:
        raise UserError(
            f"This checkpoint is missing the weights for {some_of(missing)}. "
            "Download all of its .safetensors files."
        )
    return tensors


def _drop_copied_head(tensors: dict[str, StoredTensor]) -> None:
    """Like transformers, tie the head to the embedding unless the two were saved different."""
    head, table = tensors.get(f"{HEAD}.weight"), tensors.get(f"{EMBEDDING}.weight")
    if head and table:
        pairs = zip(head.chunks(), table.chunks(), strict=True)
        if all((left == right).all() for left, right in pairs):
            del tensors[f"{HEAD}.weight"]


def _plan(name: str, tensor: StoredTensor, layout: Layout, storage: str) -> TensorPlan:
    kind = _KINDS[storage] if len(tensor.shape) == 2 else F32
    module = name.rpartition(".")[0]
    if offset := norm_offset(layout.architecture, module):
        return TensorPlan(name, tensor.shape, kind, lambda: [tensor.rows() + offset])
    if has_interleaved_rows(layout.architecture, module):
        return TensorPlan(name, tensor.shape, kind, partial(_interleaved, tensor, layout.head_size))
    return TensorPlan(name, tensor.shape, kind, tensor.chunks)


def _interleaved(tensor: StoredTensor, head_size: int) -> Iterator[Floats]:
    return (interleave_rows(chunk, head_size) for chunk in tensor.chunks(head_size))
