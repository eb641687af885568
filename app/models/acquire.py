"""Getting from a source to a GGUF on disk: as it is, downloaded, converted or quantized."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from app.engine.client import quantize
from app.errors import UserError
from app.files import check_room, find_file, read_json, scratch_folder
from app.formats import tokenizer_files
from app.formats.gguf_file import SHARD_NAME, has_gguf_magic, read_gguf_set, shard_names
from app.formats.safetensors_file import read_safetensors
from app.models import checkpoint, names, quants
from app.models.checkpoint_config import read_layout
from app.models.facts import facts_of
from app.models.sources import HubSource
from app.progress import Progress
from app.wording import some_of

if TYPE_CHECKING:
    from app.models.hub import RemoteFile, Repository

_CHECKPOINT_FILES = ("config.json", checkpoint.INDEX, "tokenizer.model", *tokenizer_files.NAMES)
_MADE = "model.gguf"


@dataclass(frozen=True)
class Acquired:
    path: Path
    name: str


@dataclass(frozen=True)
class Acquisition:
    """Whatever has to be written goes into `folder`."""

    folder: Path
    downloads: Path
    quant: str | None
    progress: Progress

    def acquire(self, source: Path | HubSource) -> Acquired:
        if isinstance(source, HubSource):
            return self._from_hub(source)
        if source.is_dir():
            return self._from_folder(source)
        if source.suffix.lower() in (".safetensors", ".json") and not has_gguf_magic(source):
            if source.suffix.lower() == ".safetensors":
                read_safetensors(source)  # A damaged file is the better thing to report.
            return self._from_checkpoint(source.parent, names.folder_name(source.parent))
        return self._from_gguf(source)

    def _from_folder(self, folder: Path) -> Acquired:
        present = sorted(path.name for path in folder.iterdir())
        if _is_checkpoint(present) or not _ggufs(present):
            return self._from_checkpoint(folder, names.folder_name(folder))
        found = _ggufs(present)
        wanted = [name for name in found if quants.in_file_name(name) == self.quant] or found
        if len(wanted) > 1:
            raise UserError(f"{folder.name} holds several models: {some_of(wanted)}. Choose one.")
        return self._from_gguf(folder / wanted[0])

    def _from_gguf(self, path: Path) -> Acquired:
        model = read_gguf_set(path)
        has, name = facts_of(model).quantization.lower(), _stem(path.name)
        if self.quant in (None, has):
            return Acquired(model.files[0], name)
        if has not in quants.UNQUANTIZED:
            raise UserError(
                f"{path.name} is already quantized ({has.upper()}), and quantizing twice loses too "
                "much. Add it as it is, or start from an f16 file."
            )
        file_type = quants.file_type(quants.checked(self.quant or ""))
        check_room(self.folder, sum(tensor.size for tensor in model.tensors.values()) * 6 // 10)
        quantize(model.files[0], self.folder / _MADE, file_type, self.progress)
        return Acquired(
            self.folder / _MADE, f"{quants.without_quant(name).strip('-._')}-{self.quant}"
        )

    def _from_checkpoint(self, folder: Path, name: str) -> Acquired:
        _check_holds_model([path.name for path in folder.iterdir()], name)
        quant = self.quant and quants.checked(self.quant)
        checkpoint.import_checkpoint(folder, self.folder / _MADE, name, quant, self.progress)
        return Acquired(self.folder / _MADE, name)

    def _from_hub(self, source: HubSource) -> Acquired:
        from app.models.hub import open_repository  # Slow to import, and seldom needed.

        self.progress.report(f"Looking up {source.repo}")
        repository = open_repository(source)
        self.progress.check()
        folder = repository.folder_of(source)
        files = repository.within(folder)
        inside = [f.path for f in repository.files if not folder or f.path.startswith(f"{folder}/")]
        chosen = source.path if source.path.lower().endswith(".gguf") else None
        chosen = chosen or self._choose_gguf(_ggufs(inside), _is_checkpoint(list(files)), source)
        if chosen is None:
            return self._from_hub_checkpoint(repository, files)
        everything = {file.path: file for file in repository.files}
        if missing := [path for path in shard_names(chosen) if path not in everything]:
            raise UserError(f"{source.repo} is missing {some_of(missing)}, so it cannot be used.")
        shards = [everything[path] for path in shard_names(chosen)]
        self._download(repository, shards, self.folder)
        return Acquired(self.folder / shards[0].name, _stem(shards[0].name))

    def _choose_gguf(self, paths: list[str], has_checkpoint: bool, source: HubSource) -> str | None:
        by_quant = {quants.in_file_name(path) or path: path for path in reversed(paths)}
        if paths and not self.quant:
            return by_quant[quants.for_download(list(by_quant))]
        if self.quant in by_quant or has_checkpoint or not paths:
            return by_quant.get(self.quant or "")
        raise UserError(
            f"{source.repo} has no {self.quant} file. Choose from {', '.join(sorted(by_quant))}."
        )

    def _from_hub_checkpoint(
        self, repository: "Repository", files: dict[str, "RemoteFile"]
    ) -> Acquired:
        name = repository.id.rpartition("/")[2]
        _check_holds_model(list(files), repository.id)
        if self.quant:
            quants.checked(self.quant)
        with scratch_folder(self.downloads) as folder:
            # The small files come first, so that a refusal does not wait for gigabytes.
            self._download(repository, [files[n] for n in _CHECKPOINT_FILES if n in files], folder)
            read_layout(read_json(folder / "config.json"))
            weights = checkpoint.weight_names(find_file(folder, checkpoint.INDEX), list(files))
            self._download(repository, [files[weight] for weight in weights], folder)
            return self._from_checkpoint(folder, name)

    def _download(self, repository: "Repository", files: list["RemoteFile"], folder: Path) -> None:
        from app.models.download import download

        download(repository, files, folder, self.downloads, self.progress)


def _is_checkpoint(present: list[str]) -> bool:
    lower = [name.lower() for name in present]
    has_weights = any(n.endswith(".safetensors") and not n.startswith("adapter") for n in lower)
    return "config.json" in lower and has_weights


def _check_holds_model(present: list[str], place: str) -> None:
    lower = [name.lower() for name in present]
    if "adapter_config.json" in lower and not _is_checkpoint(present):
        raise UserError(f"{place} holds an adapter, not a model. Add it as an adapter.")
    if "config.json" not in lower:
        raise UserError(
            f"{place} holds no model: neither a .gguf file, nor a checkpoint with its config.json."
        )


def _ggufs(paths: list[str]) -> list[str]:
    """Return the models among some files, each split set by its first file."""
    found = (p for p in paths if p.lower().endswith(".gguf") and "mmproj" not in p.lower())
    present = {shard_names(path)[0]: path for path in sorted(found, reverse=True)}
    return sorted(present.values())


def _stem(file_name: str) -> str:
    shard = SHARD_NAME.fullmatch(file_name)
    return shard["stem"] if shard else Path(file_name).stem
