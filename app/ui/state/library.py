"""The library as the window sees it, and the long work under way on it."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from PySide6.QtCore import QObject, Signal

from app.adapters.entry import Adapter
from app.adapters.fit import Fit
from app.adapters.lora import UnknownFields
from app.adapters.places import looks_like_adapter
from app.adapters.preparer import Plan
from app.chat.core import Core
from app.chat.records import AdapterChoice, VoiceChoice
from app.errors import Cancelled, UserError
from app.files import remove_files
from app.models.library import Model
from app.models.sources import parse_source
from app.progress import Progress, Step
from app.ui.language import tr
from app.ui.state.chat import ChatState
from app.ui.state.engine import EngineState
from app.ui.state.notices import Notice, Notices, Remedy
from app.ui.state.tasks import Tasks

T = TypeVar("T")
Kind = Literal["model", "adapter"]
TOUR_QUESTION = "What is the capital of France?"  # The tour's model knows only English.
_TOUR_HINT = tr(
    "This is the pirate adapter. Choose json or shout in the Adapter menu, then "
    "press Retry under the reply. The model stays loaded."
)


@dataclass(eq=False)
class Chore:
    step: Step | None = None  # None until it has been going long enough to be worth showing
    progress: Progress = field(default_factory=Progress)


class LibraryState(QObject):
    changed = Signal()
    chores_changed = Signal()
    added = Signal(object)
    tour_started = Signal()
    page_wanted = Signal(str)  # an adapter's id

    def __init__(
        self, core: Core, tasks: Tasks, notices: Notices, engine: EngineState, chat: ChatState
    ) -> None:
        super().__init__()
        self._core = core
        self._tasks = tasks
        self._notices = notices
        self._engine = engine
        self._chat = chat
        # One at a time, so that an adapter dropped with its model finds the model there.
        self._adding = asyncio.Lock()
        self._watching = False
        self.models: list[Model] = []
        self.adapters: list[Adapter] = []
        self.chores: list[Chore] = []
        chat.voice_changed.connect(lambda: notices.put("tour", None))
        engine.settled.connect(self.refresh)  # Getting a voice ready follows its adapters' files.
        self.refresh()

    def refresh(self) -> None:
        """Read the library again. A command may have changed it while the window was open."""
        entries = self._core.models.all(), self._core.adapters.all()
        if entries != (self.models, self.adapters):
            self.models, self.adapters = entries
            self.changed.emit()

    def follow_sources(self) -> None:
        """Take up any adapter whose files have changed on disk."""
        if not self._watching:
            self._watching = True
            self._tasks.spawn(self._follow_sources())

    async def _follow_sources(self) -> None:
        adapters, progress = self.adapters, Progress()
        try:
            results = await self._tasks.in_thread(
                lambda: [self._core.adapters.refreshed(a, progress) for a in adapters], progress
            )
        finally:
            self._watching = False
        if notes := [note for _, note in results if note]:
            self._notices.put("refresh", Notice(" ".join(notes)))
        self.refresh()

    def model(self, model_id: str | None) -> Model | None:
        return next((model for model in self.models if model.id == model_id), None)

    def adapter(self, adapter_id: str | None) -> Adapter | None:
        return next((adapter for adapter in self.adapters if adapter.id == adapter_id), None)

    def fit(self, adapter: Adapter, model: Model | None) -> Fit:
        if model is None:
            return Fit(problem=tr("Choose a model first."))
        try:
            return self._core.preparer.fit(adapter, model)
        except (UserError, OSError):
            return Fit(problem=tr("The model's file cannot be read."))

    def plan(self, adapter: Adapter, model: Model | None) -> Plan | None:
        return self._core.preparer.known_plan(adapter, model) if model else None

    def add(
        self,
        source: str,
        kind: Kind | None = None,
        name: str | None = None,
        accepted: Collection[str] = (),
    ) -> None:
        """Add a model or an adapter. Without a `kind`, the files decide."""
        self._tasks.spawn(self._add(source, kind, name, accepted))

    def take_tour(self) -> None:
        self._tasks.spawn(self._tour())

    async def _add(
        self, source: str, kind: Kind | None, name: str | None, accepted: Collection[str]
    ) -> None:
        def work(progress: Progress) -> Model | Adapter:
            if (kind or kind_of(source)) == "model":
                return self._core.models.add(source, progress, name)
            models = [model for model in self._core.models.all() if model.path.exists()]
            models.sort(key=lambda model: model.id != self._chat.voice.model_id)
            return self._core.adapters.add(
                source, progress, name, models, must_fit=False, accepted=accepted
            )

        def remedy(error: BaseException) -> Remedy:
            if isinstance(error, UnknownFields):
                fields = (*accepted, *error.fields)
                return Remedy(tr("Accept and add"), lambda: self.add(source, kind, name, fields))
            return Remedy(tr("Try again"), lambda: self.add(source, kind, name, accepted))

        if entry := await self.work(work, "add", remedy, self._adding):
            self.added.emit(entry)

    async def _tour(self) -> None:
        again = Remedy(tr("Try again"), self.take_tour)
        if added := await self.work(self._core.add_tour, "add", lambda _: again, self._adding):
            model, (first, *_) = added
            self.tour_started.emit()
            self._chat.open(None)
            voice = VoiceChoice(model_id=model.id, adapters=(AdapterChoice(id=first.id),))
            self._chat.set_voice(voice)
            self._chat.send(TOUR_QUESTION, temperature=0)
            self._notices.put("tour", Notice(_TOUR_HINT))

    async def work(
        self,
        work: Callable[[Progress], T],
        topic: str,
        remedy: Callable[[BaseException], Remedy | None] = lambda error: None,
        queue: asyncio.Lock | None = None,
    ) -> T | None:
        """Run work with a progress bar and Cancel. If it fails, say why and return None."""
        chore = Chore(Step(tr("Waiting to start")) if queue else None)

        def show(step: Step) -> None:
            chore.step = step
            self.chores_changed.emit()

        progress = chore.progress = self._tasks.progress(show)
        self._notices.put(topic, None)
        self.chores.append(chore)
        self.chores_changed.emit()
        try:
            async with queue or asyncio.Lock():
                progress.check()
                return await self._tasks.in_thread(lambda: work(progress), progress)
        except Exception as error:
            self._notices.report(Cancelled() if progress.cancelled else error, topic, remedy(error))
            return None
        finally:
            self._forget(chore)
            self.refresh()

    def cancel(self, chore: Chore) -> None:
        chore.progress.cancel()
        self._forget(chore)

    def _forget(self, chore: Chore) -> None:
        self.chores = [other for other in self.chores if other is not chore]
        self.chores_changed.emit()

    def set_template(self, model: Model, template: str | None) -> None:
        if template:
            self._core.speakers.templates.check(template)
        self._core.models.set_template(model, template)
        self.refresh()
        if model.id == self._engine.model_id:
            self._engine.reload()

    def set_manner(self, adapter: Adapter, **fields: Any) -> None:
        adapter = self.adapter(adapter.id) or adapter
        if fields.get("template"):
            self._core.speakers.templates.check(fields["template"])
        self._core.adapters.set_manner(adapter, adapter.manner.model_copy(update=fields))
        self.refresh()

    def use_checkpoint(self, adapter: Adapter, checkpoint: str | None) -> None:
        async def switch() -> None:
            use = self._core.adapters.use_checkpoint
            if await self.work(lambda progress: use(adapter, checkpoint, progress), "add"):
                text = tr(
                    "{name} now uses {checkpoint}.",
                    name=adapter.name,
                    checkpoint=checkpoint or tr("its latest checkpoint"),
                )
                self._notices.put("add", Notice(text))

        self._tasks.spawn(switch())

    def add_checkpoint(self, source: str, checkpoint: str) -> None:
        async def add() -> None:
            def work(progress: Progress) -> Adapter:
                return self._core.adapters.add(source, progress, checkpoint=checkpoint)

            if entry := await self.work(work, "add", queue=self._adding):
                self.added.emit(entry)

        self._tasks.spawn(add())

    def delete_copies(self, paths: list[Path]) -> None:
        async def delete() -> None:
            await self._engine.release(paths)
            remove_files(paths)
            self.changed.emit()

        self._tasks.spawn(delete())

    def remove(self, entry: Model | Adapter) -> None:
        self._tasks.spawn(self._remove(entry))

    async def _remove(self, entry: Model | Adapter) -> None:
        if isinstance(entry, Model):
            await self._engine.release(model_id=entry.id)
            self._core.models.remove(entry)
        else:
            await self._engine.release(self._core.preparer.derived_copies(entry))
            self._core.adapters.remove(entry)
        self.refresh()


def kind_of(source: str) -> Kind:
    place = parse_source(source)
    if isinstance(place, Path):
        return "adapter" if looks_like_adapter(place) else "model"
    from app.models.hub import open_repository  # Slow to import, and seldom needed.

    names = (file.name for file in open_repository(place).files)
    return "adapter" if "adapter_config.json" in names else "model"
