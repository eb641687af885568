"""The models that the user has added."""

import shutil
import sqlite3
from dataclasses import dataclass, replace
from pathlib import Path

from app.database import Database, new_id
from app.engine.voice import ModelFile
from app.errors import UserError
from app.files import remove_files, scratch_folder
from app.formats.gguf_file import Gguf, read_gguf_set, shard_names
from app.models import names, quants
from app.models.acquire import Acquisition
from app.models.facts import ModelFacts, facts_of, stamp
from app.models.sources import HubSource, parse_source
from app.paths import Paths
from app.progress import Progress
from app.wording import well_formed


@dataclass(frozen=True)
class Model:
    id: str
    name: str
    path: Path
    source: str
    facts: ModelFacts
    template: str | None
    owned: bool  # whether we made the file, and so may delete it

    @property
    def file(self) -> ModelFile:
        return ModelFile(self.facts.fingerprint, self.path)


class ModelLibrary:
    def __init__(self, database: Database, paths: Paths) -> None:
        self._database = database
        self._paths = paths
        self._last_header: tuple[str, Gguf] | None = None

    def all(self) -> list[Model]:
        rows = self._database.rows("SELECT * FROM models ORDER BY name COLLATE NOCASE")
        return [self._model(row) for row in rows]

    def get(self, model_id: str | None) -> Model | None:
        rows = self._database.rows("SELECT * FROM models WHERE id = ?", model_id)
        return self._model(rows[0]) if rows else None

    def named(self, name: str) -> Model:
        return names.find(name, self.all(), "model")

    def _model(self, row: sqlite3.Row) -> Model:
        path, facts = Path(row["path"]), ModelFacts.model_validate_json(row["facts"])
        owned = not path.is_absolute()
        path = self._paths.models / path
        return Model(row["id"], row["name"], path, row["source"], facts, row["template"], owned)

    def add(
        self,
        text: str | Path,
        progress: Progress,
        name: str | None = None,
        quant: str | None = None,
    ) -> Model:
        """Add a model. One that the library has already is returned as it is."""
        source = parse_source(text)
        quant = quant or (source.quant if isinstance(source, HubSource) else None)
        quant = quant and quants.normal(quant)
        origin = well_formed(f"{source}:{quant}" if quant else str(source))
        known = [m for m in self.all() if name is None or names.same(m.name, name)]
        # A checkpoint on disk may have been trained further since, so it is imported anew.
        if isinstance(source, HubSource) or source.suffix.lower() == ".gguf":
            for model in known:
                if model.source == origin and model.path.exists():
                    return self.current(model)
        if name is not None:
            names.check_free(name, self.all(), "model")

        model_id = new_id()
        with scratch_folder(self._paths.models) as scratch:
            (work := scratch / model_id).mkdir()
            got = Acquisition(work, self._paths.downloads, quant, progress).acquire(source)
            if same_file := next((model for model in known if model.path == got.path), None):
                return self.current(same_file)
            facts = facts_of(read_gguf_set(got.path))
            progress.check()
            owned = got.path.parent == work
            with self._database.transaction():
                if name is None:
                    name = names.unused(got.name, self.all(), "model")
                self._database.insert(
                    "models",
                    id=model_id,
                    name=names.check_free(name, self.all(), "model"),
                    path=f"{model_id}/{got.path.name}" if owned else str(got.path),
                    source=origin,
                    facts=facts.model_dump_json(),
                )
                if owned:
                    work.rename(self._paths.models / model_id)
        return self.named(name)

    def current(self, model: Model) -> Model:
        """Return the entry as its file is now, or say what has become of the file."""
        if not model.path.is_file():
            raise UserError(
                f"The file of {model.name} is no longer at {model.path}. "
                "Put it back, or remove the model and add it again."
            )
        files = [model.path.with_name(name) for name in shard_names(model.path.name)]
        if [stamp(file) for file in files if file.exists()] == model.facts.stamps:
            return model
        facts = facts_of(read_gguf_set(model.path))
        self._database.update("models", model.id, facts=facts.model_dump_json())
        self._forget_caches(model)
        return replace(model, facts=facts)

    def header(self, model: Model) -> Gguf:
        last = self._last_header
        if last is None or last[0] != model.facts.fingerprint:
            last = self._last_header = (model.facts.fingerprint, read_gguf_set(model.path))
        return last[1]

    def set_template(self, model: Model, template: str | None) -> None:
        self._database.update("models", model.id, template=template)

    def remove(self, model: Model) -> None:
        """Forget a model. Its file is deleted only if we made it and no other entry uses it."""
        self._database.rows("DELETE FROM models WHERE id = ?", model.id)
        if model.owned and all(other.path != model.path for other in self.all()):
            shutil.rmtree(model.path.parent, ignore_errors=True)
        self._forget_caches(model)

    def _forget_caches(self, model: Model) -> None:
        for folder in (self._paths.engine_adapters, self._paths.derived_models):
            remove_files(folder.glob(f"*-{model.facts.fingerprint[:16]}.*"))
