"""What the library records about one version of an adapter, and reading it from its files."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from app.adapters import locate
from app.adapters.gguf_adapter import read_gguf_adapter
from app.adapters.lora import Lora
from app.adapters.peft import read_peft
from app.formats.tokenizer_files import AddedToken, read_tokenizer_files


class Dialect(BaseModel):
    """How the adapter was spoken to in training, if its tokenizer files came with it."""

    model_config = ConfigDict(frozen=True)

    template: str | None = None
    named: dict[str, str] = {}
    added: list[AddedToken] = []
    end_ids: list[int] = []


class AdapterFacts(BaseModel):
    model_config = ConfigDict(frozen=True)

    base: str
    rank: int
    size: int
    architecture: str | None
    shapes: dict[str, tuple[int, int]]
    engine_bytes: int
    dialect: Dialect


def read_lora(folder: Path) -> Lora:
    """Read an adapter whose files `locate.gather` has put in `folder`."""
    if (folder / locate.GGUF).exists():
        return read_gguf_adapter(folder / locate.GGUF)
    weights = next(folder / name for name in locate.WEIGHTS if (folder / name).exists())
    return read_peft(folder / locate.CONFIG, weights)


def facts_of(folder: Path, lora: Lora) -> AdapterFacts:
    files = read_tokenizer_files(folder)
    return AdapterFacts(
        base=lora.base,
        rank=max(pair.rank for pair in lora.pairs.values()),
        size=sum(path.stat().st_size for path in folder.iterdir()),
        architecture=lora.architecture,
        shapes={module: pair.shape for module, pair in lora.pairs.items()},
        engine_bytes=sum(4 * pair.rank * sum(pair.shape) for pair in lora.pairs.values()),
        dialect=Dialect(
            template=files.template, named=files.named, added=files.added, end_ids=files.end_ids
        ),
    )
