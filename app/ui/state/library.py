"""The library as the window sees it, and the additions under way."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from PySide6.QtCore import QObject, Signal

from app.adapters.fit import Fit
from app.adapters.library import Adapter
from app.adapters.locate import looks_like_adapter
from app.chat.core import Core
from app.chat.records import AdapterChoice, VoiceChoice
from app.errors import Cancelled, UserError
from app.models.library import Model
from app.models.sources import parse_source
from app.progress import Progress, Step
from app.ui.state.chat import ChatState
from app.ui.state.engine import EngineState
from app.ui.state.notices import Notice, Notices, Remedy
from app.ui.state.tasks import Tasks

T = TypeVar("T")
Kind = Literal["model", "adapter"]
TOUR_QUESTION = "What is the capital of France?"
_TOUR_HINT = (
    "This is the pirate adapter. Choose json or shout in the Adapter menu, then press Retry "
    "under the reply. The model stays loaded."
)


@dataclass(eq=False)
class Addition:
    step: Step
    progress: Progress = field(default_factory=Progress)


class LibraryState(QObject):
    changed = Signal()
    additions_changed = Signal()
    added = Signal()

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
        self._turn = asyncio.Lock()
        self.models: list[Model] = []
        self.adapters: list[Adapter] = []
        self.additions: list[Addition] = []
        chat.voice_changed.connect(lambda: notices.put("tour", None))
        self.refresh()

    def refresh(self) -> None:
        """Read the library again. A command may have changed it while the window was open."""
        entries = self._core.models.all(), self._core.adapters.all()
        if entries != (self.models, self.adapters):
            self.models, self.adapters = entries
            self.changed.emit()

    def model(self, model_id: str | None) -> Model | None:
        return next((model for model in self.models if model.id == model_id), None)

    def adapter(self, adapter_id: str) -> Adapter | None:
        return next((adapter for adapter in self.adapters if adapter.id == adapter_id), None)

    def fit(self, adapter: Adapter, model: Model | None) -> Fit:
        if model is None:
            return Fit(problem="Choose a model first.")
        try:
            return self._core.adapters.fit(adapter, model)
        except (UserError, OSError):
            return Fit(problem="The model's file cannot be read.")

    def choose_model(self, model: Model) -> None:
        """Switch the conversation's model, keeping the adapters that also fit the new one."""
        fitting = {a.id for a in self.adapters if not self.fit(a, model).problem}
        kept = tuple(choice for choice in self._chat.voice.adapters if choice.id in fitting)
        self._chat.set_voice(VoiceChoice(model_id=model.id, adapters=kept))

    def choose_adapter(self, adapter: Adapter | None, model_id: str | None = None) -> None:
        stack = (AdapterChoice(id=adapter.id),) if adapter else ()
        model_id = model_id or self._chat.voice.model_id
        self._chat.set_voice(VoiceChoice(model_id=model_id, adapters=stack))

    def add(self, source: str, kind: Kind | None = None, name: str | None = None) -> None:
        """Add a model or an adapter and switch to it. Without a `kind`, the files decide."""
        self._tasks.spawn(self._add(source, kind, name))

    def take_tour(self) -> None:
        self._tasks.spawn(self._tour())

    async def _add(self, source: str, kind: Kind | None, name: str | None) -> None:
        def work(progress: Progress) -> Model | Adapter:
            if (kind or kind_of(source)) == "model":
                return self._core.models.add(source, progress, name)
            models = [model for model in self._core.models.all() if model.path.exists()]
            models.sort(key=lambda model: model.id != self._chat.voice.model_id)
            return self._core.adapters.add(source, progress, name, models)

        entry = await self._run(work, lambda: self.add(source, kind, name))
        if isinstance(entry, Model):
            self.choose_model(entry)
        elif entry and entry.model_id:
            self.choose_adapter(entry, entry.model_id)
        elif entry:
            base = f", {entry.facts.base}," if entry.facts.base else ""
            text = f"{entry.name} is in the library. Add its base model{base} to talk to it."
            self._notices.put("add", Notice(text))

    async def _tour(self) -> None:
        if added := await self._run(self._core.add_tour, self.take_tour):
            model, (first, *_) = added
            self._chat.open(None)
            self.choose_adapter(first, model.id)
            self._chat.send(TOUR_QUESTION, temperature=0)
            self._notices.put("tour", Notice(_TOUR_HINT))

    async def _run(self, work: Callable[[Progress], T], again: Callable[[], None]) -> T | None:
        addition = Addition(Step("Waiting to start"))

        def show(step: Step) -> None:
            addition.step = step
            self.additions_changed.emit()

        progress = addition.progress = self._tasks.progress(show)
        self._notices.put("add", None)
        self.additions.append(addition)
        self.additions_changed.emit()
        try:
            async with self._turn:
                progress.check()
                result = await self._tasks.in_thread(lambda: work(progress), progress)
        except Exception as error:
            fault = Cancelled() if progress.cancelled else error
            self._notices.report(fault, "add", Remedy("Try again", again))
            return None
        finally:
            self._forget(addition)
        self.refresh()
        self.added.emit()
        return result

    def cancel(self, addition: Addition) -> None:
        addition.progress.cancel()
        self._forget(addition)

    def _forget(self, addition: Addition) -> None:
        self.additions = [other for other in self.additions if other is not addition]
        self.additions_changed.emit()

    def set_template(self, model: Model, template: str | None) -> None:
        if template:
            self._core.speakers.templates.check(template)
        self._core.models.set_template(model, template)
        self.refresh()
        if model.id == self._engine.model_id:
            self._engine.reload()

    def remove(self, entry: Model | Adapter) -> None:
        self._tasks.spawn(self._remove(entry))

    async def _remove(self, entry: Model | Adapter) -> None:
        if isinstance(entry, Model):
            await self._engine.release(entry.id)
            self._core.models.remove(entry)
        else:
            self._core.adapters.remove(entry)
        self.refresh()


def kind_of(source: str) -> Kind:
    place = parse_source(source)
    if isinstance(place, Path):
        return "adapter" if looks_like_adapter(place) else "model"
    from app.models.hub import open_repository  # Slow to import, and seldom needed.

    names = (file.name for file in open_repository(place).files)
    return "adapter" if "adapter_config.json" in names else "model"
