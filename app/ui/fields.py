"""Controls for settings. Each shows a value, and says when the user has changed it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QWheelEvent
from PySide6.QtWidgets import QButtonGroup, QDoubleSpinBox, QFrame, QLineEdit

from app.ui.widgets import Button, row


class Field(QFrame):
    edited = Signal(object)

    def show_value(self, value: Any) -> None:
        raise NotImplementedError


class Choice(Field):
    def __init__(self, options: Mapping[Any, str]) -> None:
        super().__init__()
        group = QButtonGroup(self)
        self.buttons = {
            value: Button(text, partial(self.edited.emit, value), "segment")
            for value, text in options.items()
        }
        for button in self.buttons.values():
            button.setCheckable(True)
            group.addButton(button)
        self.setProperty("kind", "info")
        self.setLayout(row(*self.buttons.values(), spacing=0, margins=2))

    def show_value(self, value: Any) -> None:
        self.buttons[value].setChecked(True)


class _Box(QDoubleSpinBox):
    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()  # Scrolling the page must not change what passes under the pointer.


class Number(Field):
    def __init__(self, low: float, high: float, step: float = 1) -> None:
        super().__init__()
        self._whole = step >= 1
        self.box = _Box()
        self.box.setDecimals(0 if self._whole else 2)
        self.box.setRange(low, high)
        self.box.setSingleStep(step)
        self.box.setKeyboardTracking(False)
        self.box.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.box.setButtonSymbols(_Box.ButtonSymbols.NoButtons)
        self.box.setAlignment(Qt.AlignmentFlag.AlignRight)
        self.box.setFixedWidth(92)
        self.box.valueChanged.connect(lambda: self.edited.emit(self.value()))
        self.setLayout(row(self.box))
        self.setFocusProxy(self.box)

    def value(self) -> float:
        return int(self.box.value()) if self._whole else self.box.value()

    def show_value(self, value: Any) -> None:
        self.box.blockSignals(True)
        self.box.setValue(value)
        self.box.blockSignals(False)


class OptionalNumber(Field):
    """A number, or the value `unset`, which leaves the matter to Lorikeet."""

    def __init__(self, unset: object, unset_text: str, number: Number, usual: int) -> None:
        super().__init__()
        self._unset = unset
        self.number, self.mode = number, Choice({False: unset_text, True: "Custom"})
        number.show_value(usual)
        number.edited.connect(self.edited)
        self.mode.edited.connect(
            lambda custom: self.edited.emit(number.value() if custom else unset)
        )
        self.setLayout(row(number, self.mode))

    def show_value(self, value: Any) -> None:
        custom = value != self._unset
        self.mode.show_value(custom)
        self.number.setVisible(custom)
        if custom:
            self.number.show_value(value)


class TextList(Field):
    r"""Texts on one line, parted by commas. `\n` is a new line and `\,` a comma."""

    def __init__(self, placeholder: str) -> None:
        super().__init__()
        self.line = QLineEdit(placeholderText=placeholder)
        self.setFixedWidth(220)
        self.line.editingFinished.connect(self._read)
        self.setLayout(row(self.line))
        self.setFocusProxy(self.line)

    def _read(self) -> None:
        if self.line.isModified():
            parts = self.line.text().replace("\\,", "\0").split(",")
            texts = (part.strip().replace("\0", ",").replace("\\n", "\n") for part in parts)
            self.edited.emit(tuple(filter(None, texts)))

    def show_value(self, value: Any) -> None:
        self.line.setText(", ".join(t.replace(",", "\\,").replace("\n", "\\n") for t in value))
