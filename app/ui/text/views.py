"""Selectable text that is as tall as its content."""

import math

from PySide6.QtCore import QEvent, QSize, Qt, QUrl
from PySide6.QtGui import QDesktopServices, QPainter, QPaintEvent, QTextOption, QWheelEvent
from PySide6.QtWidgets import QSizePolicy, QTextBrowser

from app.ui import theme
from app.ui.markdown import IS_CODE, IS_RULE, PADDING, MarkdownDocument, is_web_address
from app.ui.painting import paint_plate

_PIXELS = 15


class TextView(QTextBrowser):
    def __init__(self) -> None:
        super().__init__()
        self.setFont(theme.font(_PIXELS))
        self.setOpenLinks(False)
        self.setUndoRedoEnabled(False)
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.document().setDocumentMargin(0)
        self.document().setIndentWidth(26)
        self.document().documentLayout().documentSizeChanged.connect(self._fit)

    def _fit(self) -> None:
        self.setFixedHeight(math.ceil(self.document().size().height()))

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()  # The transcript scrolls, and a message does not.


class PlainView(TextView):
    """Only as wide as its longest line, as a bubble should be."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.setPlainText(text)
        lines = text[:4000].splitlines() or [""]
        self._width = max(self.fontMetrics().horizontalAdvance(line[:200]) for line in lines) + 4
        self.setSizePolicy(QSizePolicy.Policy.Maximum, QSizePolicy.Policy.Fixed)
        self.setMinimumWidth(1)

    def sizeHint(self) -> QSize:
        return QSize(self._width, self.height())


class MarkdownView(TextView):
    def __init__(self) -> None:
        self._shown = ("", False)
        super().__init__()
        self._markdown = MarkdownDocument(self.document())
        self.anchorClicked.connect(self._open)

    def show_text(self, text: str, *, final: bool) -> None:
        if (text, final) != self._shown:
            self._shown = (text, final)
            self._markdown.show(text, final=final)
        self.setVisible(bool(text.strip()))

    def _open(self, address: QUrl) -> None:
        if is_web_address(address.toString()):
            QDesktopServices.openUrl(address)

    def changeEvent(self, event: QEvent) -> None:
        text, final = self._shown
        if event.type() == QEvent.Type.StyleChange and text:
            self._markdown.reset()
            self._markdown.show(text, final=final)
        super().changeEvent(event)

    def paintEvent(self, event: QPaintEvent) -> None:
        """Paint what a document cannot: round corners behind code, rules and quote bars."""
        layout, width = self.document().documentLayout(), self.viewport().width()
        with QPainter(self.viewport()) as painter:
            for frame in self.document().rootFrame().childFrames():
                if frame.frameFormat().boolProperty(IS_CODE):
                    first = layout.blockBoundingRect(frame.firstCursorPosition().block())
                    last = layout.blockBoundingRect(frame.lastCursorPosition().block())
                    box = first.united(last).toRect().adjusted(-PADDING, -PADDING, 0, PADDING)
                    box.setRight(width - 1)
                    paint_plate(painter, box, "sunken", radius=10)
            block = self.cursorForPosition(event.rect().topLeft()).block()
            while block.isValid():
                box = layout.blockBoundingRect(block).toRect()
                if box.top() > event.rect().bottom():
                    break
                if block.blockFormat().boolProperty(IS_RULE):
                    painter.fillRect(0, box.center().y(), width, 1, theme.colour("border"))
                elif block.blockFormat().leftMargin():
                    painter.fillRect(2, box.top(), 3, box.height(), theme.colour("border"))
                block = block.next()
        super().paintEvent(event)
