"""The model and adapter dropdowns, and the adapter's strength."""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QFrame

from app.adapters import bases, summary
from app.adapters.entry import Adapter
from app.chat.records import VoiceChoice
from app.models.download_queue import Kind
from app.models.library import Model
from app.ui.dialogs import ADD_WORDING, AddDialog
from app.ui.dropdown import Dropdown, Entry
from app.ui.fields import Strength
from app.ui.language import tr
from app.ui.state.library import LibraryState
from app.ui.state.workspace import Workspace
from app.ui.widgets import STRETCH, Button, row
from app.wording import size_text


def model_summary(model: Model) -> str:
    facts = model.facts
    parts = [facts.architecture, facts.quantization, size_text(facts.size)]
    parts += [tr("sees images")] if model.projector else []
    return tr("Its file is missing") if model.is_missing else " · ".join(filter(None, parts))


def adapter_summary(adapter: Adapter) -> str:
    facts = adapter.facts
    form = facts.form + (tr(", rank {rank}", rank=summary.rank_text(adapter)) if facts.rank else "")
    return (
        tr("{form} · for {name}", form=form, name=bases.short_name(facts.base))
        if facts.base
        else form
    )


def adapter_entries(
    library: LibraryState,
    model: Model | None,
    choose: Callable[[Adapter], object],
    current: str | None = None,
) -> list[Entry]:
    """Those that fit come first, and the others are greyed out with the reason."""

    def entry(adapter: Adapter) -> Entry:
        fit, plan, detail = (
            library.fit(adapter, model),
            library.plan(adapter, model),
            adapter_summary(adapter),
        )
        if plan and plan.reasons:
            detail += tr("\nReloads, on a derived copy of {size}", size=size_text(plan.disk))
        elif fit.may_derive and plan is None:
            detail += tr("\nMay need a derived copy of the model")
        action = None if fit.problem else partial(choose, adapter)
        return Entry(adapter.name, action, fit.problem or detail, adapter.id == current)

    return sorted(map(entry, library.adapters), key=lambda entry: entry.choose is None)


def voice_entries(
    workspace: Workspace,
    voice: VoiceChoice,
    choose_adapter: Callable[[Adapter | None], object],
    choose_voice: Callable[[VoiceChoice], object],
) -> list[Entry]:
    voices = workspace.voice.saved
    is_saved = any(saved.choice == voice for saved in voices)
    only = voice.adapters[0].id if len(voice.adapters) == 1 and not is_saved else None
    model = workspace.library.model(voice.model_id)
    adapters = adapter_entries(workspace.library, model, choose_adapter, only)
    named = [
        Entry(
            saved.name,
            partial(choose_voice, saved.choice),
            " · ".join(filter(None, [tr("Saved voice"), workspace.voice.label(saved.choice)])),
            saved.choice == voice,
        )
        for saved in voices
    ]
    none = Entry(
        tr("None"),
        partial(choose_adapter, None),
        tr("The model as it is"),
        not (voice.adapters or is_saved),
    )
    return [none, *sorted(adapters + named, key=lambda entry: entry.choose is None)]


class VoiceBar(QFrame):
    def __init__(self, workspace: Workspace, toggle_panel: Callable[[], object]) -> None:
        super().__init__()
        self._workspace = workspace
        self._voice, self._library = workspace.voice, workspace.library
        self.models, self.adapters = Dropdown(tr("Model")), Dropdown(tr("Adapter"))
        self.strength = Strength()
        self.more = Button(tr("Voice"), toggle_panel, "nav", "voice")
        self.more.setCheckable(True)
        self.setProperty("kind", "bar")
        parts = (self.models, self.adapters, self.strength, STRETCH, self.more)
        self.setLayout(row(*parts, spacing=10, margins=(18, 11, 12, 11)))
        self.strength.edited.connect(
            lambda value: self._voice.set_strength(self._voice.current.adapters[0].id, value)
        )
        for signal in (
            *(workspace.chat.voice_changed, self._voice.saved_changed),
            *(self._library.changed, workspace.engine.settled),
        ):
            signal.connect(self._fill)
        self._fill()

    def _fill(self) -> None:
        voice = self._voice.current
        entries = [
            Entry(
                m.name,
                partial(self._voice.choose_model, m),
                model_summary(m),
                m.id == voice.model_id,
            )
            for m in self._library.models
        ]
        self.models.fill([*entries, self._add_entry("model")], tr("Choose…"))
        entries = voice_entries(
            self._workspace, voice, self._voice.choose_adapter, self._voice.propose
        )
        label = self._voice.label(voice)
        self.adapters.fill([*entries, self._add_entry("adapter")], label, bool(voice.adapters))
        self.strength.setVisible(len(voice.adapters) == 1)
        if len(voice.adapters) == 1:
            self.strength.show_value(voice.adapters[0].strength)

    def _add_entry(self, kind: Kind) -> Entry:
        return Entry(
            ADD_WORDING[kind], lambda: AddDialog(self._library, kind, self).open(), icon="plus"
        )
