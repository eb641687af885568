"""The adapters that the user has added: stable entries over immutable versions."""

import hashlib
import shutil
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from app.adapters import locate
from app.adapters.facts import AdapterFacts, facts_of, read_lora
from app.adapters.fit import Fit, judge
from app.adapters.lora import check_values
from app.adapters.verify import verify
from app.adapters.writer import write_for_engine
from app.database import Database, new_id
from app.errors import UserError
from app.files import replacing, scratch_folder, sha256
from app.models import names
from app.models.library import Model, ModelLibrary
from app.models.sources import parse_source
from app.paths import Paths
from app.progress import Progress
from app.wording import well_formed

# Raise this when the same files would be written or judged otherwise: it retires cached results.
_CONVERSION = 1
_CURRENT = """
    SELECT adapters.*, facts FROM adapters JOIN adapter_versions
    ON adapter_id = id AND adapter_versions.digest = adapters.digest
"""


@dataclass(frozen=True)
class Adapter:
    id: str
    name: str
    source: str
    model_id: str | None
    digest: str
    path: Path  # the folder with our copy of its files
    facts: AdapterFacts


class AdapterLibrary:
    def __init__(self, database: Database, paths: Paths, models: ModelLibrary) -> None:
        self._database = database
        self._paths = paths
        self._models = models

    def all(self) -> list[Adapter]:
        rows = self._database.rows(f"{_CURRENT} ORDER BY name COLLATE NOCASE")
        return [self._adapter(row) for row in rows]

    def get(self, adapter_id: str) -> Adapter | None:
        rows = self._database.rows(f"{_CURRENT} WHERE id = ?", adapter_id)
        return self._adapter(rows[0]) if rows else None

    def named(self, name: str) -> Adapter:
        return names.find(name, self.all(), "adapter")

    def _adapter(self, row: sqlite3.Row) -> Adapter:
        facts = AdapterFacts.model_validate_json(row["facts"])
        path = self._paths.adapters / row["digest"]
        return Adapter(
            row["id"], row["name"], row["source"], row["model_id"], row["digest"], path, facts
        )

    def add(
        self,
        text: str | Path,
        progress: Progress,
        name: str | None = None,
        models: Sequence[Model] = (),
    ) -> Adapter:
        """Add an adapter. If `models` are given, it must run on the first of them that it fits.

        Adding from the same place again makes a new version of the same entry.
        """
        source = parse_source(text)
        with scratch_folder(self._paths.adapters) as scratch:
            (folder := scratch / "files").mkdir()
            found = locate.gather(source, folder, self._paths.downloads, progress)
            progress.report("Checking the adapter")
            lora = read_lora(folder)
            check_values(lora)
            if isinstance(source, Path) and source.is_file() and lora.architecture is None:
                source = source.parent
            origin, facts = well_formed(str(source)), facts_of(folder, lora)
            adapter = Adapter("", name or found, origin, None, _digest(folder), folder, facts)
            if name is not None:
                names.check_free(name, [a for a in self.all() if a.source != origin], "adapter")
            model = min(models, key=lambda m: bool(self.fit(adapter, m).problem), default=None)
            if model:
                self.prepare(adapter, self._models.current(model), progress)
            progress.check()
            return self.named(self._record(adapter, model, named=name is not None))

    def _record(self, adapter: Adapter, model: Model | None, *, named: bool) -> str:
        with self._database.transaction():
            entries = self.all()
            earlier = [entry for entry in entries if entry.source == adapter.source]
            earlier = [e for e in earlier if not named or names.same(e.name, adapter.name)]
            if earlier:
                adapter_id, name = earlier[0].id, earlier[0].name
                model_id = model.id if model else earlier[0].model_id
                self._database.update(
                    "adapters", adapter_id, digest=adapter.digest, model_id=model_id
                )
            else:
                adapter_id = new_id()
                choose = names.check_free if named else names.unused
                name = choose(adapter.name, entries, "adapter")
                self._database.insert(
                    "adapters",
                    id=adapter_id,
                    name=name,
                    source=adapter.source,
                    model_id=model and model.id,
                    digest=adapter.digest,
                )
            version = {"adapter_id": adapter_id, "digest": adapter.digest}
            self._database.rows(
                "DELETE FROM adapter_versions WHERE adapter_id = ? AND digest = ?",
                *version.values(),
            )
            self._database.insert(
                "adapter_versions", **version, facts=adapter.facts.model_dump_json()
            )
            home = self._paths.adapters / adapter.digest
            home.mkdir(exist_ok=True)
            for file in adapter.path.iterdir():
                file.replace(home / file.name)
        return name

    def fit(self, adapter: Adapter, model: Model) -> Fit:
        return judge(adapter.facts, model, self._models.header(model))

    def prepare(self, adapter: Adapter, model: Model, progress: Progress) -> Path:
        """Return the file that the engine loads for this adapter on this model, or refuse."""
        name = f"{adapter.digest}-{_CONVERSION}-{model.facts.fingerprint[:16]}.gguf"
        path = self._paths.engine_adapters / name
        if path.exists():
            return path
        if problem := self.fit(adapter, model).problem:
            raise UserError(
                f"{adapter.name} cannot run on {model.name}. {problem} "
                "Use the model that it was trained on."
            )
        if not adapter.path.is_dir():
            raise UserError(f"Lorikeet's copy of {adapter.name} is gone. Add the adapter again.")
        lora, base = read_lora(adapter.path), self._models.header(model)
        verify(lora, adapter.facts.dialect, base, progress)
        with replacing(path) as scratch:
            write_for_engine(lora, base, scratch, progress)
        return path

    def remove(self, adapter: Adapter) -> None:
        """Delete an entry and our copies. The files that it was added from are not touched."""
        with self._database.transaction():
            unshared = self._database.rows(
                "SELECT digest FROM adapter_versions WHERE adapter_id = ? "
                "EXCEPT SELECT digest FROM adapter_versions WHERE adapter_id != ?",
                adapter.id,
                adapter.id,
            )
            self._database.rows("DELETE FROM adapters WHERE id = ?", adapter.id)
        for (digest,) in unshared:
            shutil.rmtree(self._paths.adapters / digest, ignore_errors=True)
            for cached in self._paths.engine_adapters.glob(f"{digest}-*"):
                cached.unlink(missing_ok=True)


def _digest(folder: Path) -> str:
    files = sorted(path for path in folder.iterdir() if path.name != locate.CARD)
    listing = "".join(f"{path.name} {sha256(path)}\n" for path in files)
    return hashlib.sha256(listing.encode()).hexdigest()[:32]
