"""Telling from the names of some files which models they are."""

from collections.abc import Collection, Iterable

from app.errors import UserError
from app.formats.gguf_file import shard_names
from app.models import quants
from app.models.projectors import candidates, is_projector_name
from app.models.repository import RemoteFile, Repository
from app.wording import some_of


def is_checkpoint(present: Iterable[str]) -> bool:
    lower = [name.lower() for name in present]
    has_weights = any(n.endswith(".safetensors") and not n.startswith("adapter") for n in lower)
    return "config.json" in lower and has_weights


def check_holds_model(present: Collection[str], place: str) -> None:
    lower = [name.lower() for name in present]
    if "adapter_config.json" in lower and not is_checkpoint(present):
        raise UserError(f"{place} holds an adapter, not a model. Add it as an adapter.")
    if "config.json" not in lower:
        raise UserError(
            f"{place} holds no model: neither a .gguf file, nor a checkpoint with its config.json."
        )


def ggufs(paths: Iterable[str]) -> list[str]:
    """Return the models among some files, each split set by its first file."""
    found = (path for path in paths if path.lower().endswith(".gguf"))
    models = (p for p in found if not is_projector_name(p) and "imatrix.gguf" not in p.lower())
    return sorted({shard_names(path)[0]: path for path in sorted(models, reverse=True)}.values())


def by_quant(paths: Iterable[str]) -> dict[str, str]:
    """Where a quantization is published whole and split too, the whole file is taken."""
    ordered = sorted(ggufs(paths), key=lambda path: (len(shard_names(path)), len(path), path))
    return {quants.in_file_name(path) or path: path for path in reversed(ordered)}


def files_of(repository: Repository, path: str) -> tuple[list[RemoteFile], RemoteFile | None]:
    """Return a GGUF model's shards, and its projector."""
    everything = repository.below("")
    if missing := [shard for shard in shard_names(path) if shard not in everything]:
        raise UserError(f"{repository.id} is missing {some_of(missing)}, so it cannot be used.")
    shards = [everything[shard] for shard in shard_names(path)]
    for folder in (shards[0].folder, "", None):
        near = [other for other, file in everything.items() if folder in (None, file.folder)]
        if found := candidates(path, near, published=folder is not None):
            return shards, everything[found[0]]
    return shards, None


def shard_of(first: str, other: str) -> bool:
    return other in shard_names(first)
