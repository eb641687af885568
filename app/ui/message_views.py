"""One message in the transcript."""

from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QWidget

from app.chat.records import Message, ReplyDetails
from app.progress import Step
from app.ui.notice_area import notice_box
from app.ui.shade_view import ShadeView
from app.ui.state.notices import Notice, Remedy
from app.ui.state.workspace import Workspace
from app.ui.text_view import MarkdownView, PlainView
from app.ui.widgets import (
    STRETCH,
    Button,
    StepBar,
    clear,
    column,
    icon_button,
    label,
    panel,
    row,
    tooltip,
)

_ENDINGS = {
    "cancelled": "stopped",
    "writing": "interrupted",
    "token_limit": "reached the token limit",
    "context_full": "the context is full",
}


def reply_facts(details: ReplyDetails, *, live: bool, with_model: bool = True) -> str:
    speed = details.usage.tokens_per_second
    facts = [details.voice.model_name * with_model, f"{speed:.0f} tok/s" if speed else ""]
    return " · ".join(filter(None, [*facts, "" if live else _ENDINGS.get(details.ending, "")]))


class UserView(QWidget):
    def __init__(self, workspace: Workspace, message: Message, parent: QWidget) -> None:
        super().__init__(parent)
        self.text = PlainView(message.content)
        self.text.setAccessibleName("Your message")
        bubble = panel("bubble", row(self.text, margins=(16, 10, 13, 10)))
        compare = icon_button(
            "Answer in several voices", lambda: workspace.compare.open(message), "compare"
        )
        self.setLayout(row(50, STRETCH, column(STRETCH, compare, 4), bubble, spacing=4))


class ReplyView(QWidget):
    def __init__(self, workspace: Workspace, message: Message, parent: QWidget) -> None:
        super().__init__(parent)
        self._chat, self._shading = workspace.chat, workspace.shading
        self.shaded = ShadeView()
        self._message = message
        self._error_shown: str | None = None
        self.text, self._reasoning = MarkdownView(), MarkdownView()
        self.text.setAccessibleName("Reply")
        self._reasoning_toggle = Button("Reasoning", self.refresh, "quiet", "right")
        self._reasoning_toggle.setCheckable(True)
        self._reasoning_box = panel("info", row(self._reasoning, margins=12))
        self._step, self._bar = label(kind="muted"), StepBar()
        self._bar.setFixedWidth(120)
        self._waiting = panel("", row(self._step, self._bar, STRETCH, spacing=12))
        self._error = column()

        self.voice, self.facts = label(kind="chip"), label(kind="small")
        self._position = label(kind="small")
        self._previous = icon_button("Previous version", lambda: self._turn(-1), "left")
        self._next = icon_button("Next version", lambda: self._turn(1), "right")
        self._copy = icon_button("Copy", self._copy_text, "copy")
        self.retry = icon_button("Retry in the current voice", self._retry, "retry")
        self._compare = icon_button(
            "Compare voices", lambda: workspace.compare.open(self._message), "compare"
        )
        self._shade = icon_button(
            "Show where the adapter acts", lambda: self._shading.toggle(self._message), "shade"
        )
        versions = (self._previous, self._position, self._next)
        actions = row(*versions, self._copy, self.retry, self._compare, self._shade, spacing=2)
        self.voice.setFixedHeight(20)
        footer = panel("", row(self.voice, self.facts, STRETCH, actions))
        footer.setFixedHeight(28)
        top = row(self._reasoning_toggle, STRETCH)
        parts = (
            top,
            self._reasoning_box,
            self.text,
            self.shaded,
            self._waiting,
            self._error,
            footer,
        )
        self.setLayout(column(*parts, spacing=6))
        self.show_message(message)

    def show_message(self, message: Message) -> None:
        self._message = message
        self.refresh()

    def refresh(self) -> None:
        message, details = self._message, self._message.details or ReplyDetails(ending="end")
        writing = self._chat.writing
        live = writing is not None and writing.message.id == message.id
        self.text.show_text(message.content, final=not live)
        if self.shaded.show_shading(self._shading.shown.get(message.id)):
            self.text.hide()

        unfolded = self._reasoning_toggle.isChecked()
        title = "Reasoning…" if live and not message.content else "Reasoning"
        self._reasoning_toggle.setVisible(bool(message.reasoning))
        self._reasoning_box.setVisible(unfolded)
        if message.reasoning:
            self._reasoning_toggle.present(title, "down" if unfolded else "right")
            self._reasoning.show_text(message.reasoning if unfolded else "", final=not live)

        self._waiting.setVisible(live and not message.content and not message.reasoning)
        step = (writing and writing.step) or Step("Getting ready")
        self._step.setText(f"{step.label}…")
        self._bar.show_step(step if live else Step("", 0, 1))
        self._show_error(details.error)
        self._show_footer(details, live=live, busy=writing is not None)

    def _show_error(self, error: str | None) -> None:
        if error != self._error_shown:
            self._error_shown = error
            clear(self._error)
            if error:
                self._error.addWidget(notice_box(Notice(error, True, Remedy("Retry", self._retry))))

    def _show_footer(self, details: ReplyDetails, *, live: bool, busy: bool) -> None:
        self.voice.setText(details.voice.adapter_label)
        self.voice.setMinimumWidth(min(self.voice.sizeHint().width(), 200))
        self.voice.setVisible(bool(details.voice.adapters))
        self.facts.setText(reply_facts(details, live=live))
        self.facts.setToolTip(tooltip(" ".join(details.notes)) if details.notes else "")
        siblings = [] if live else self._chat.siblings(self._message)
        for widget in (self._previous, self._position, self._next):
            widget.setVisible(len(siblings) > 1)
        if self._message.id in siblings:
            position = siblings.index(self._message.id)
            self._position.setText(f"{position + 1}/{len(siblings)}")
            self._previous.setEnabled(position > 0 and not busy)
            self._next.setEnabled(position + 1 < len(siblings) and not busy)
        self._copy.setVisible(not live and bool(self._message.content))
        self._shade.setVisible(bool(details.tokens))
        for button in (self.retry, self._compare):
            button.setVisible(not live)
            button.setEnabled(not busy)

    def _turn(self, by: int) -> None:
        siblings = self._chat.siblings(self._message)
        self._chat.show_branch(siblings[siblings.index(self._message.id) + by])

    def _copy_text(self) -> None:
        QGuiApplication.clipboard().setText(self._message.content)

    def _retry(self) -> None:
        self._chat.retry(self._message)
