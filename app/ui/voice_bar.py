"""The model and adapter dropdowns."""

from functools import partial

from PySide6.QtWidgets import QFrame

from app.adapters.library import Adapter
from app.models.library import Model
from app.ui.dialogs import AddDialog
from app.ui.dropdown import Dropdown, Entry
from app.ui.state.library import Kind
from app.ui.state.workspace import Workspace
from app.ui.widgets import STRETCH, row
from app.wording import size_text


def model_summary(model: Model) -> str:
    facts = model.facts
    parts = [facts.architecture, facts.quantization, size_text(facts.size)]
    return " · ".join(filter(None, parts)) if model.path.exists() else "Its file is missing"


def adapter_summary(adapter: Adapter) -> str:
    base = f"for {adapter.facts.base.rstrip('/').rpartition('/')[2]}" if adapter.facts.base else ""
    return " · ".join(filter(None, [f"Rank {adapter.facts.rank}", base]))


class VoiceBar(QFrame):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._chat, self._library = workspace.chat, workspace.library
        self.models, self.adapters = Dropdown("Model"), Dropdown("Adapter")
        self.setProperty("kind", "bar")
        self.setLayout(
            row(self.models, self.adapters, STRETCH, spacing=10, margins=(18, 11, 18, 11))
        )
        self._chat.voice_changed.connect(self._fill)
        self._library.changed.connect(self._fill)
        self._fill()

    def _fill(self) -> None:
        model = self._library.model(self._chat.voice.model_id)
        choose = self._library.choose_model
        entries = [
            Entry(m.name, partial(choose, m), model_summary(m), current=m is model)
            for m in self._library.models
        ]
        self.models.fill([*entries, self._add_entry("model")], "Choose…")

        chosen = {choice.id for choice in self._chat.voice.adapters}
        none = partial(self._library.choose_adapter, None)
        entries = [self._adapter_entry(a, model, a.id in chosen) for a in self._library.adapters]
        entries.sort(key=lambda entry: entry.choose is None)
        first = Entry("None", none, "The model as it is", current=not chosen)
        self.adapters.fill([first, *entries, self._add_entry("adapter")], "Removed", bool(chosen))

    def _adapter_entry(self, adapter: Adapter, model: Model | None, current: bool) -> Entry:
        fit = self._library.fit(adapter, model)
        choose = None if fit.problem else partial(self._library.choose_adapter, adapter)
        return Entry(adapter.name, choose, fit.problem or adapter_summary(adapter), current)

    def _add_entry(self, kind: Kind) -> Entry:
        return Entry(
            f"Add {kind}…", lambda: AddDialog(self._library, kind, self).open(), icon="plus"
        )
