"""The library screen: the models and adapters, to add and remove."""

from functools import partial

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from app.adapters.entry import Adapter
from app.chat.voices import SavedVoice
from app.models.library import Model
from app.ui.dialogs import ADD_WORDING, AddDialog, ConfirmDialog
from app.ui.dropdown import Dropdown
from app.ui.language import tr, trn
from app.ui.notice_area import NoticeArea
from app.ui.state.library import Kind
from app.ui.state.workspace import Workspace
from app.ui.template_menu import template_entries
from app.ui.voice_bar import adapter_summary, model_summary
from app.ui.widgets import (
    STRETCH,
    Button,
    Glyph,
    card_of,
    centred,
    clear,
    column,
    described,
    icon_button,
    label,
    panel,
    row,
    scrolling,
    tooltip,
)
from app.wording import size_text


class LibraryPage(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._library, self._voice = workspace.library, workspace.voice
        self._preparer = workspace.core.preparer
        self._sections = column(spacing=22)
        title = label(tr("Library"), "title")
        content = column(title, self._sections, STRETCH, spacing=14, margins=(0, 26, 0, 18))
        bottom = column(NoticeArea(workspace), margins=(0, 0, 0, 14))
        self.setLayout(column(scrolling(centred(content)), centred(bottom), spacing=0))
        self._library.changed.connect(self._fill)
        self._voice.saved_changed.connect(self._fill)

    def showEvent(self, event: QShowEvent) -> None:
        self._fill()

    def _fill(self) -> None:
        clear(self._sections)
        models = [self._row(m, model_summary(m), self._templates(m)) for m in self._library.models]
        adapters = [
            self._row(a, adapter_summary(a), self._inspect(a)) for a in self._library.adapters
        ]
        self._sections.addWidget(self._section("model", models))
        self._sections.addWidget(self._section("adapter", adapters))
        if voices := [self._voice_row(saved) for saved in self._voice.saved]:
            self._sections.addWidget(
                panel("", column(label(tr("Saved voices"), "heading"), card_of(voices)))
            )
        if copies := self._preparer.derived_copies():
            size = size_text(sum(copy.stat().st_size for copy in copies))
            hint = tr(
                "Some adapters run on a derived copy of their model, which is rebuilt when needed."
            )
            delete = Button(
                tr("Delete"), partial(self._library.delete_copies, copies), icon="trash"
            )
            title = (
                trn("{count} derived model", "{count} derived models", len(copies)) + f", {size}"
            )
            self._sections.addWidget(card_of([described(title, hint, delete)]))

    def _inspect(self, adapter: Adapter) -> QWidget:
        button = Button(tr("Inspect"), partial(self._library.page_wanted.emit, adapter.id))
        button.setAccessibleName(tr("Inspect {name}", name=adapter.name))
        return button

    def _voice_row(self, saved: SavedVoice) -> QWidget:
        model = self._library.model(saved.choice.model_id)
        adapters = self._voice.label(saved.choice) or tr("No adapter")
        base = model.name if model else tr("a removed model")
        about = tr("{adapters} on {base}", adapters=adapters, base=base)
        text = tr("Its model, its adapters and your conversations stay.")
        confirm = partial(
            ConfirmDialog,
            self,
            tr("Remove {name}?", name=saved.name),
            text,
            tr("Remove"),
            partial(self._voice.forget, saved),
        )
        return described(
            saved.name,
            about,
            icon_button(tr("Remove {name}", name=saved.name), lambda: confirm().open(), "trash"),
        )

    def _section(self, kind: Kind, rows: list[QWidget]) -> QWidget:
        add = Button(
            ADD_WORDING[kind], lambda: AddDialog(self._library, kind, self).open(), icon="plus"
        )
        empty = label(tr("None yet. Drop one on this window."), "muted", centre=True)
        card = card_of(rows or [panel("", row(empty, margins=26))])
        return panel(
            "",
            column(
                row(
                    label(tr("Models") if kind == "model" else tr("Adapters"), "heading"),
                    STRETCH,
                    add,
                ),
                card,
            ),
        )

    def _row(self, entry: Model | Adapter, summary: str, *controls: QWidget) -> QWidget:
        name = label(entry.name, "strong")
        name.setToolTip(tooltip(entry.source))
        text = column(name, label(summary, "small"), spacing=2)
        glyph = Glyph("model" if isinstance(entry, Model) else "adapter", "accent", 22)
        remove = icon_button(
            tr("Remove {name}", name=entry.name), partial(self._confirm_remove, entry), "trash"
        )
        layout = row(glyph, text, STRETCH, *controls, remove, spacing=14, margins=(16, 12, 14, 12))
        return panel("", layout)

    def _templates(self, model: Model) -> Dropdown:
        dropdown, use = Dropdown(tr("Template"), 220), partial(self._library.set_template, model)
        dropdown.fill(template_entries(self, model.template, tr("Its own"), use))
        return dropdown

    def _confirm_remove(self, entry: Model | Adapter) -> None:
        if isinstance(entry, Adapter):
            fate = tr("Lorikeet's copy is deleted, and the files that you added it from are not.")
        else:
            fate = tr("Its file is deleted.") if entry.owned else tr("Its file stays where it is.")
        text, remove = (
            tr("{fate} Your conversations stay.", fate=fate),
            partial(self._library.remove, entry),
        )
        ConfirmDialog(
            self, tr("Remove {name}?", name=entry.name), text, tr("Remove"), remove
        ).open()
