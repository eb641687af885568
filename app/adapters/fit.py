"""Whether an adapter fits a model, judged from recorded shapes and so quick enough for a menu."""

import re
from dataclasses import dataclass

from app.adapters.facts import AdapterFacts
from app.formats.gguf_file import Gguf
from app.formats.tensor_names import ARCHITECTURES, EMBEDDING, HEAD
from app.models import quants
from app.models.library import Model

_REPACKAGING = re.compile(r"\b(unsloth|bnb|[48]bit|gguf|hf|mlx|meta)\b|-\d{5}-of-\d{5}")


@dataclass(frozen=True)
class Fit:
    problem: str | None = None  # why it cannot run there
    note: str | None = None  # why it may disappoint there


def judge(adapter: AdapterFacts, model: Model, header: Gguf) -> Fit:
    if reason := _misfit(adapter, header):
        made_for = f"It was made for {adapter.base or 'another model'}"
        return Fit(problem=f"{made_for}, and {reason}.")
    if adapter.base and not _is_same_model(adapter.base, model):
        return Fit(
            note=f"was trained on {adapter.base}, and this model is {model.name}. "
            "The shapes agree, but it may not act as it was trained to."
        )
    return Fit()


def _misfit(adapter: AdapterFacts, header: Gguf) -> str | None:
    if header.architecture not in ARCHITECTURES.values():
        return f"adapters run on qwen2, llama and Mistral, while this is {header.architecture}"
    if adapter.architecture not in (None, header.architecture):
        return f"it is for the {adapter.architecture} architecture, not {header.architecture}"
    for module, (rows, columns) in adapter.shapes.items():
        if module in (EMBEDDING, HEAD) and f"{HEAD}.weight" not in header.tensors:
            return "it changes only one of the embedding and the head, which this model ties"
        tensor = header.tensors.get(f"{module}.weight")
        if tensor is None:
            return f"this model has no {module}"
        wanted = (columns, rows) if module == EMBEDDING else (rows, columns)
        if tensor.shape != wanted:
            sizes = f"{module} is {_size(tensor.shape)}, not {_size(wanted)}"
            return f"this model has another shape ({sizes})"
    return None


def _size(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def _is_same_model(base: str, model: Model) -> bool:
    aliases = (
        model.facts.own_name,
        model.name,
        model.path.stem,
        model.source.removesuffix(".gguf"),
    )
    return _essence(base) in map(_essence, aliases)


def _essence(name: str) -> str:
    """Reduce a repository, path or file name to what stays the same when a model is repackaged."""
    name = re.sub(r"[/\\]snapshots[/\\]\w+", "", name).rstrip("/\\")
    last = quants.without_quant(re.split(r"[/\\]|--", name)[-1])
    return re.sub(r"[\W_]", "", _REPACKAGING.sub("", last))
