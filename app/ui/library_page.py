"""The library screen: the models and adapters, to add and remove."""

from functools import partial

from PySide6.QtWidgets import QWidget

from app.adapters.library import Adapter
from app.chat.templates import BUILT_IN, read_template
from app.models.library import Model
from app.ui.dialogs import AddDialog, ConfirmDialog, pick
from app.ui.dropdown import Dropdown, Entry
from app.ui.notice_area import NoticeArea
from app.ui.state.library import Kind
from app.ui.state.workspace import Workspace
from app.ui.voice_bar import adapter_summary, model_summary
from app.ui.widgets import (
    STRETCH,
    Button,
    Glyph,
    card_of,
    centred,
    clear,
    column,
    icon_button,
    label,
    panel,
    row,
    scrolling,
    tooltip,
)


class LibraryPage(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._library = workspace.library
        self._sections = column(spacing=22)
        title = label("Library", "title")
        content = column(title, self._sections, STRETCH, spacing=14, margins=(0, 26, 0, 18))
        bottom = column(NoticeArea(workspace), margins=(0, 0, 0, 14))
        self.setLayout(column(scrolling(centred(content)), centred(bottom), spacing=0))
        self._library.changed.connect(self._fill)
        self._fill()

    def _fill(self) -> None:
        clear(self._sections)
        models = [self._row(m, model_summary(m), self._templates(m)) for m in self._library.models]
        adapters = [self._row(a, adapter_summary(a)) for a in self._library.adapters]
        self._sections.addWidget(self._section("model", models))
        self._sections.addWidget(self._section("adapter", adapters))

    def _section(self, kind: Kind, rows: list[QWidget]) -> QWidget:
        add = Button(
            f"Add {kind}…", lambda: AddDialog(self._library, kind, self).open(), icon="plus"
        )
        empty = label(f"No {kind}s yet. Drop one on this window.", "muted", centre=True)
        card = card_of(rows or [panel("", row(empty, margins=26))])
        return panel("", column(row(label(f"{kind.capitalize()}s", "heading"), STRETCH, add), card))

    def _row(self, entry: Model | Adapter, summary: str, *controls: QWidget) -> QWidget:
        name = label(entry.name, "strong")
        name.setToolTip(tooltip(entry.source))
        text = column(name, label(summary, "small"), spacing=2)
        glyph = Glyph("model" if isinstance(entry, Model) else "adapter", "accent", 22)
        remove = icon_button(f"Remove {entry.name}", partial(self._confirm_remove, entry), "trash")
        layout = row(glyph, text, STRETCH, *controls, remove, spacing=14, margins=(16, 12, 14, 12))
        return panel("", layout)

    def _templates(self, model: Model) -> Dropdown:
        use = partial(self._library.set_template, model)

        def from_file() -> None:
            pick(self, "Choose a template", lambda path: use(read_template(path)), folder=False)

        options: dict[str | None, str] = {None: "Its own", **{n: n for n in sorted(BUILT_IN)}}
        options.setdefault(model.template, "From a file")
        entries = [
            Entry(t, partial(use, v), current=v == model.template) for v, t in options.items()
        ]
        dropdown = Dropdown("Template", popup_width=220)
        dropdown.fill([*entries, Entry("Choose a file…", from_file, icon="file")])
        return dropdown

    def _confirm_remove(self, entry: Model | Adapter) -> None:
        if isinstance(entry, Adapter):
            fate = "Lorikeet's copy is deleted, and the files that you added it from are not."
        else:
            fate = "Its file is deleted." if entry.owned else "Its file stays where it is."
        text, remove = f"{fate} Your conversations stay.", partial(self._library.remove, entry)
        ConfirmDialog(self, f"Remove {entry.name}?", text, "Remove", remove).open()
