"""Colouring code. A long block is coloured a slice at a time, between frames."""

import functools
import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from PySide6.QtCore import QObject, QTimer
from PySide6.QtGui import QColor, QTextCharFormat, QTextCursor, QTextDocument, QTextFormat

from app.ui import theme

AT_ONCE = 1500  # characters
_SLICE_SECONDS, _LONGEST_LINE = 0.003, 2000


def code_style() -> QTextCharFormat:
    return QTextCharFormat(_style(None, theme.text_size()))


@functools.cache
def _style(ink: str | None, size: int) -> QTextCharFormat:
    style = QTextCharFormat()
    style.setFontFamilies([theme.code_family()])
    style.setProperty(QTextFormat.Property.FontPixelSize, round(size * 0.87))
    if ink:
        style.setForeground(QColor(f"#{ink}"))
    return style


@functools.lru_cache(maxsize=64)
def _lexer(language: str) -> Any:
    # Importing Pygments is slow, and asking it for an unknown name scans every installed package.
    from pygments.lexers import get_all_lexers, get_lexer_by_name

    if any(language in aliases for _, aliases, _, _ in get_all_lexers(plugins=False)):
        return get_lexer_by_name(language)
    return None


@functools.cache
def _ink(look: str, kind: Any) -> str | None:
    from pygments.styles import get_style_by_name

    style = get_style_by_name(look)
    while not style.styles_token(kind) and kind.parent is not None:
        kind = kind.parent
    return style.style_for_token(kind)["color"]


def coloured(code: str, language: str) -> Iterator[tuple[str, QTextCharFormat]]:
    """Yield the code in runs of one style."""
    lexer, size = _lexer(language.lower()) if language else None, theme.text_size()
    # A lexer's regular expressions can take minutes over one line of minified code.
    if lexer is None or max(map(len, code.split("\n"))) > _LONGEST_LINE:
        yield code, _style(None, size)
        return
    look, left = theme.value("code_style"), len(code)
    tokens = lexer.get_tokens_unprocessed(code + "\n")  # Many lexers need a line to end.
    pieces = ((None if text.isspace() else _ink(look, kind), text) for _, kind, text in tokens)
    for ink, run in itertools.groupby(pieces, lambda piece: piece[0]):
        if text := "".join(piece for _, piece in run)[:left]:
            left -= len(text)
            yield text, _style(ink, size)


def units(text: str) -> int:
    """Qt counts UTF-16 units, so an emoji is two."""
    return len(text) if text.isascii() else len(text.encode("utf-16-le", "replace")) // 2


class Colourist(QObject):
    def __init__(self, document: QTextDocument) -> None:
        super().__init__(document)
        self._cursor = QTextCursor(document)
        self._jobs: deque[Iterator[None]] = deque()
        self._timer = QTimer(self)
        self._timer.timeout.connect(self._work)

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def colour(self, position: int, code: str, language: str) -> None:
        """The code must be in the document at `position`, and stay there."""
        self._jobs.append(self._steps(position, code, language))
        self._timer.start(1)

    def forget(self) -> None:
        self._jobs.clear()

    def _steps(self, position: int, code: str, language: str) -> Iterator[None]:
        for text, style in coloured(code, language):
            self._cursor.setPosition(position)
            self._cursor.setPosition(
                position := position + units(text), QTextCursor.MoveMode.KeepAnchor
            )
            self._cursor.setCharFormat(style)
            yield

    def _work(self) -> None:
        deadline = time.perf_counter() + _SLICE_SECONDS
        self._cursor.beginEditBlock()
        while self._jobs and time.perf_counter() < deadline:
            if next(self._jobs[0], self) is self:
                self._jobs.popleft()
        self._cursor.endEditBlock()
        if not self._jobs:
            self._timer.stop()
