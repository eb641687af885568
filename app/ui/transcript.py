"""The messages of the branch on show."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QScrollArea, QWidget

from app.chat.core import is_in_prompt
from app.chat.records import Message
from app.ui.message_views import ReplyView, UserView
from app.ui.state.workspace import Workspace
from app.ui.widgets import STRETCH, centred, clear, column, label, panel, row, rule

_NEAR_THE_END = 24


class Transcript(QScrollArea):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._chat = chat = workspace.chat
        self.views: dict[str, QWidget] = {}
        self._messages = column(spacing=18)
        text = label("The model no longer sees the messages above: its context is full", "small")
        self.context_marker = panel("", row(rule(), text, rule(), spacing=12))
        self._marked: str | None = None
        self._page = panel("page", centred(column(self._messages, STRETCH, margins=(0, 24, 0, 16))))
        self.setWidget(self._page)
        self.setWidgetResizable(True)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setAccessibleName("Conversation")
        self._following = True
        self.verticalScrollBar().valueChanged.connect(self._scrolled)
        self.verticalScrollBar().rangeChanged.connect(self._follow)
        chat.messages_changed.connect(self._rebuild)
        chat.reply_changed.connect(self._update)
        workspace.shading.changed.connect(self._shaded)

    @property
    def replies(self) -> list[ReplyView]:
        return [view for view in self.views.values() if isinstance(view, ReplyView)]

    def _scrolled(self, value: int) -> None:
        self._following = value >= self.verticalScrollBar().maximum() - _NEAR_THE_END

    def _follow(self) -> None:
        """Stay at the end as it moves, but only for a user who was there."""
        if self._following:
            self.verticalScrollBar().setValue(self.verticalScrollBar().maximum())

    def _rebuild(self) -> None:
        """Keep the views that the new branch starts with, and make the rest."""
        self._mark(None)
        messages = self._chat.messages
        pairs = zip(self.views.items(), messages, strict=False)
        self.views = {key: view for (key, view), message in pairs if key == message.id}
        clear(self._messages, keep=len(self.views))
        for reply in self.replies:
            reply.refresh()
        for message in messages[len(self.views) :]:
            kind = ReplyView if message.role == "assistant" else UserView
            view = kind(self._workspace, message, self._page)
            self.views[message.id] = view
            self._messages.addWidget(view)
        self._mark(self._first_seen())
        self._following = True
        self._follow()

    def _update(self, message: Message) -> None:
        if isinstance(view := self.views.get(message.id), ReplyView):
            view.show_message(message)
        if not self._chat.writing:
            for reply in self.replies:
                reply.refresh()
        self._mark(self._first_seen())

    def _shaded(self, message_id: str) -> None:
        if isinstance(view := self.views.get(message_id), ReplyView):
            view.refresh()

    def _first_seen(self) -> str | None:
        """Return the oldest message that the last reply saw, if it did not see them all."""
        last = self._chat.messages[-1].details if self._chat.messages else None
        if last is None or not last.left_out:
            return None
        turns = [m for m in self._chat.messages if is_in_prompt(m) and m.role != "system"]
        return turns[last.left_out].id

    def _mark(self, message_id: str | None) -> None:
        if message_id == self._marked:
            return
        self._marked = message_id
        self._messages.removeWidget(self.context_marker)
        if message_id:
            place = self._messages.indexOf(self.views[message_id])
            self._messages.insertWidget(place, self.context_marker)
        self.context_marker.setVisible(message_id is not None)
