"""Finding an adapter's files in what the user gave, and gathering them under their usual names."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from app.errors import UserError
from app.files import check_not_placeholder
from app.formats import tokenizer_files
from app.formats.gguf_file import check_not_old_format, has_gguf_magic, read_gguf
from app.models import names
from app.models.sources import HubSource
from app.progress import Progress
from app.wording import some_of

CONFIG, GGUF, CARD = "adapter_config.json", "adapter.gguf", "readme.md"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_MAX_GGUF_ADAPTER = 4 << 30


def choose_files(paths: Iterable[str], place: str) -> dict[str, str]:
    """Map each usual name to one of `paths`, which are relative and use forward slashes."""
    paths = list(paths)
    by_name = {path.lower(): path for path in paths}
    steps = {m[0]: int(m[1]) for p in by_name if (m := _CHECKPOINT.fullmatch(p.split("/")[0]))}
    # A training run has its final adapter at the top, unless it was cut short.
    for prefix in ["", *(f"{name}/" for name in sorted(steps, key=lambda name: -steps[name]))]:
        if weights := next((name for name in WEIGHTS if prefix + name in by_name), None):
            wanted = (CONFIG, weights, CARD, *tokenizer_files.NAMES)
            chosen = {name: by_name.get(prefix + name) or by_name.get(name) for name in wanted}
            if chosen[CONFIG] is None:
                raise UserError(
                    f"{place} has {weights} but no {CONFIG}, which holds the adapter's scale. "
                    "Put the two in one folder."
                )
            return {name: path for name, path in chosen.items() if path}
    ggufs = [path for path in paths if path.lower().endswith(".gguf") and "/" not in path]
    if len(ggufs) == 1:
        return {GGUF: ggufs[0]}
    raise UserError(_why_none(by_name, ggufs, place))


def _why_none(by_name: dict[str, str], ggufs: list[str], place: str) -> str:
    if ggufs:
        return f"{place} holds several GGUF files ({some_of(ggufs)}). Choose one."
    if "ggml-adapter-model.bin" in by_name:
        return f"{place} holds an adapter in the old GGML format. Add the PEFT folder it came from."
    if CONFIG in by_name:
        return f"{place} has {CONFIG} but no {WEIGHTS[0]} or {WEIGHTS[1]}. Copy the weights there."
    if "config.json" in by_name:
        return f"{place} holds a whole model, not an adapter. Add it as a model."
    inner = [str(PurePosixPath(path).parent) for n, path in by_name.items() if n.endswith(CONFIG)]
    if inner:
        return f"{place} has adapters in folders of their own ({some_of(inner)}). Choose one."
    return f"{place} holds no adapter. Choose the folder with {CONFIG}, or a GGUF adapter."


def _listing(folder: Path) -> list[str]:
    files = (path for path in (*folder.iterdir(), *folder.glob("*/*")) if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _is_part_of_adapter(file: Path) -> bool:
    beside = {path.name.lower() for path in file.parent.iterdir()}
    is_other_weights = file.suffix.lower() == ".safetensors" and file.name.lower() not in WEIGHTS
    return file.name.lower() in WEIGHTS or (CONFIG in beside and not is_other_weights)


def looks_like_adapter(path: Path) -> bool:
    """Guess whether something dropped on the window is an adapter rather than a model."""
    if path.is_dir():
        listing = _listing(path)
        if any(PurePosixPath(p.lower()).name in (CONFIG, *WEIGHTS) for p in listing):
            return True
        ggufs = [p for p in listing if p.lower().endswith(".gguf") and "/" not in p]
        return len(ggufs) == 1 and looks_like_adapter(path / ggufs[0])
    if has_gguf_magic(path):
        return read_gguf(path).text("general.type") == "adapter"
    return _is_part_of_adapter(path)


def gather(source: Path | HubSource, into: Path, downloads: Path, progress: Progress) -> str:
    """Copy or download the adapter's files, and return a name for it."""
    if isinstance(source, HubSource):
        return _from_hub(source, into, downloads, progress)
    if source.is_file() and has_gguf_magic(source):
        folder, chosen = source.parent, {GGUF: source.name}
    elif source.is_dir() or _is_part_of_adapter(source):
        folder = source if source.is_dir() else source.parent
        chosen = choose_files(_listing(folder), folder.name)
    else:
        check_not_placeholder(source)
        check_not_old_format(source)
        raise UserError(
            f"{source.name} is not an adapter. "
            f"Choose the folder with {CONFIG} and {WEIGHTS[0]}, or a GGUF adapter."
        )
    if GGUF in chosen and read_gguf(folder / chosen[GGUF]).text("general.type") != "adapter":
        raise UserError(f"{chosen[GGUF]} is a model, not an adapter. Add it as a model.")
    for done, (name, path) in enumerate(chosen.items()):
        progress.check()
        progress.report("Copying the adapter", done, len(chosen))
        shutil.copyfile(folder / path, into / name)
    if GGUF in chosen:
        return Path(chosen[GGUF]).stem
    name = names.folder_name(folder)
    return f"{folder.parent.name}-{name}" if _CHECKPOINT.fullmatch(name) else name


def _from_hub(source: HubSource, into: Path, downloads: Path, progress: Progress) -> str:
    from app.models.download import download  # Slow to import, and seldom needed.
    from app.models.hub import open_repository

    progress.report(f"Looking up {source.repo}")
    repository = open_repository(source)
    folder = repository.folder_of(source)
    prefix = f"{folder}/" if folder else ""
    files = {f.path.removeprefix(prefix): f for f in repository.files if f.path.startswith(prefix)}
    if source.path.lower().endswith(".gguf"):
        chosen = {GGUF: source.path.removeprefix(prefix)}
    else:
        chosen = choose_files(files, str(source))
    if GGUF in chosen and (files[chosen[GGUF]].size or 0) > _MAX_GGUF_ADAPTER:
        raise UserError(f"{source} is too large to be an adapter. Add it as a model.")
    download(repository, [files[path] for path in chosen.values()], into, downloads, progress)
    for name, path in chosen.items():
        (into / files[path].name).replace(into / name)
    return "-".join([source.repo.rpartition("/")[2], *filter(None, folder.split("/"))])
