"""The entries of a menu that overrides a chat template."""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QWidget

from app.chat.templates import BUILT_IN, read_template
from app.ui.dialogs import pick
from app.ui.dropdown import Entry
from app.ui.language import tr


def template_entries(
    parent: QWidget, current: str | None, usual: str, use: Callable[[str | None], object]
) -> list[Entry]:
    def from_file() -> None:
        pick(parent, tr("Choose a template"), lambda path: use(read_template(path)), folder=False)

    options: dict[str | None, str] = {None: usual, **{name: name for name in sorted(BUILT_IN)}}
    options.setdefault(current, tr("From a file"))
    entries = [Entry(text, partial(use, v), current=v == current) for v, text in options.items()]
    return [*entries, Entry(tr("Choose a file…"), from_file, icon="file")]
