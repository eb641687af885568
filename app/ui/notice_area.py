"""Errors, notes and additions under way, shown in place."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame, QWidget

from app.ui.state.library import Addition
from app.ui.state.notices import Notice, Remedy
from app.ui.state.workspace import Workspace
from app.ui.widgets import Button, Glyph, StepBar, clear, column, icon_button, label, panel, row
from app.wording import size_text


def notice_box(notice: Notice, dismiss: Callable[[], None] | None = None) -> QFrame:
    text = label(notice.text, wrap=True)
    text.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    glyph = Glyph("alert", "danger") if notice.is_error else Glyph("info", "accent")
    layout = row(glyph, text, spacing=10, margins=(14, 9, 9, 9))
    if notice.remedy:
        layout.addWidget(Button(notice.remedy.label, notice.remedy.run))
    if dismiss:
        layout.addWidget(icon_button("Dismiss", dismiss, "close"))
    return panel("error" if notice.is_error else "info", layout)


class _AdditionBox(QFrame):
    def __init__(self, cancel: Callable[[], None]) -> None:
        super().__init__()
        self.setProperty("kind", "info")
        self._title, self._amount, self._bar = label(wrap=True), label(kind="small"), StepBar()
        text = column(row(self._title, self._amount), self._bar)
        self.setLayout(row(text, Button("Cancel", cancel), spacing=16, margins=(14, 10, 10, 10)))

    def show_addition(self, addition: Addition) -> None:
        step = addition.step
        amount = f"{step.done / step.total:.0%}" if step.total else ""
        if step.in_bytes and step.total:
            amount = f"{size_text(step.done)} of {size_text(step.total)}"
        self._title.setText(step.label)
        self._amount.setText(amount)
        self._bar.show_step(step)


class NoticeArea(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._notices, self._library = workspace.notices, workspace.library
        self._notice_boxes, self._addition_boxes = column(), column()
        self._additions: dict[Addition, _AdditionBox] = {}
        self.setLayout(column(self._notice_boxes, self._addition_boxes))
        self._notices.changed.connect(self._show_notices)
        self._library.additions_changed.connect(self._show_additions)
        self._show_notices()

    def _show_notices(self) -> None:
        clear(self._notice_boxes)
        for topic, notice in self._notices.shown.items():
            if remedy := notice.remedy:
                fix = Remedy(remedy.label, partial(self._apply, topic, remedy))
                notice = Notice(notice.text, notice.is_error, fix)
            self._notice_boxes.addWidget(notice_box(notice, partial(self._notices.dismiss, topic)))

    def _apply(self, topic: str, remedy: Remedy) -> None:
        self._notices.put(topic, None)
        remedy.run()

    def _show_additions(self) -> None:
        additions = self._library.additions
        if list(self._additions) != additions:
            clear(self._addition_boxes)
            self._additions = {a: _AdditionBox(partial(self._library.cancel, a)) for a in additions}
            for box in self._additions.values():
                self._addition_boxes.addWidget(box)
        for addition, box in self._additions.items():
            box.show_addition(addition)
