"""The chat screen."""

from functools import partial

from PySide6.QtWidgets import QStackedWidget, QWidget

from app.ui.composer import Composer
from app.ui.notice_area import NoticeArea
from app.ui.state.library import TOUR_QUESTION
from app.ui.state.workspace import Workspace
from app.ui.status_line import StatusLine
from app.ui.transcript import Transcript
from app.ui.voice_bar import VoiceBar
from app.ui.voice_panel import VoicePanel
from app.ui.widgets import STRETCH, Button, Glyph, centred, column, label, panel, row

_OPENERS = (TOUR_QUESTION, "Write one line about rain.")


class ChatPage(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._chat = workspace.chat
        self.voice_bar, self.transcript = (
            VoiceBar(workspace, self.toggle_panel),
            Transcript(workspace),
        )
        self.panel = VoicePanel(workspace)
        self.composer, self.status = Composer(self._chat), StatusLine(workspace)
        self._middle = QStackedWidget()
        self._middle.addWidget(self._empty_state())
        self._middle.addWidget(self.transcript)
        bottom = column(NoticeArea(workspace), self.composer, self.status, margins=(0, 0, 0, 10))
        conversation = column(self._middle, centred(bottom), spacing=0)
        conversation.setStretch(0, 1)
        self.setLayout(column(self.voice_bar, row(conversation, self.panel, spacing=0), spacing=0))
        self.panel.hide()
        self.setFocusProxy(self.composer)
        self._chat.messages_changed.connect(self._refresh)

    def toggle_panel(self) -> None:
        self.panel.setVisible(self.panel.isHidden())
        self.voice_bar.more.setChecked(not self.panel.isHidden())

    def _empty_state(self) -> QWidget:
        hint = "Drop an adapter's folder on this window, or pick one from the Adapter menu."
        openers = [Button(text, partial(self._chat.send, text)) for text in _OPENERS]
        content = column(
            STRETCH,
            row(Glyph("lorikeet", size=52)),
            6,
            label("Who shall we talk to?", "title", centre=True),
            label(hint, "muted", wrap=True, centre=True),
            14,
            row(STRETCH, *openers, STRETCH),
            STRETCH,
        )
        return panel("page", centred(content))

    def _refresh(self) -> None:
        self._middle.setCurrentIndex(1 if self._chat.messages else 0)
