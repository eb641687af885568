"""Where a message is typed."""

from PySide6.QtCore import QEvent, QObject, Qt, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QFrame, QPlainTextEdit

from app.ui import theme
from app.ui.state.chat import ChatState
from app.ui.widgets import STRETCH, Button, column, restyle, row

_MOST_LINES = 9


class _Editor(QPlainTextEdit):
    submitted = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.setFont(theme.font(15))
        self.setPlaceholderText("Message…")
        self.setAccessibleName("Message")
        self.setTabChangesFocus(True)
        self.setAcceptDrops(False)  # A file dropped here is for the window.
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        self._fit()

    def _fit(self) -> None:
        lines = max(int(self.document().size().height()), 1)  # This layout measures in lines.
        policy = Qt.ScrollBarPolicy
        long = lines > _MOST_LINES
        self.setVerticalScrollBarPolicy(
            policy.ScrollBarAsNeeded if long else policy.ScrollBarAlwaysOff
        )
        self.setFixedHeight(min(lines, _MOST_LINES) * (self.fontMetrics().lineSpacing() + 1) + 11)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() not in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            super().keyPressEvent(event)
        elif event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.insertPlainText("\n")
        else:
            self.submitted.emit()

    def text(self) -> str:
        """Unlike `toPlainText`, this leaves no-break spaces as they were typed."""
        return self.document().toRawText().replace("\u2029", "\n")


class Composer(QFrame):
    def __init__(self, chat: ChatState) -> None:
        super().__init__()
        self._chat = chat
        self._drafts: dict[str | None, str] = {}
        self._conversation_id: str | None = None
        self.editor = _Editor()
        self.button = Button("Send", self._act, "round", "send", icon_only=True)
        self.setProperty("kind", "composer")
        self.setLayout(row(self.editor, column(STRETCH, self.button), margins=(12, 9, 9, 9)))
        self.setFocusProxy(self.editor)
        self.editor.installEventFilter(self)
        self.editor.submitted.connect(self._send)
        self.editor.textChanged.connect(self._refresh)
        chat.messages_changed.connect(self._swap_draft)
        chat.reply_changed.connect(self._refresh)
        self._refresh()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() in (QEvent.Type.FocusIn, QEvent.Type.FocusOut):
            restyle(self, "focused", event.type() == QEvent.Type.FocusIn)
        return False

    def _swap_draft(self) -> None:
        if self._conversation_id != self._chat.conversation_id:
            self._drafts[self._conversation_id] = self.editor.text()
            self._conversation_id = self._chat.conversation_id
            self.editor.setPlainText(self._drafts.pop(self._conversation_id, ""))
        self._refresh()

    def _refresh(self) -> None:
        busy = self._chat.writing is not None
        if self.button.accessibleName() != (name := "Stop" if busy else "Send"):
            self.button.present(name, name.lower())
        self.button.setEnabled(busy or not self.editor.document().isEmpty())

    def _act(self) -> None:
        if self._chat.writing:
            self._chat.stop()
        else:
            self._send()

    def _send(self) -> None:
        drafted_in = self._conversation_id
        if self._chat.send(self.editor.text()):
            self._drafts.pop(drafted_in, None)
            self.editor.clear()
