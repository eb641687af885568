"""Markdown into a QTextDocument, a tail at a time.

Text goes in through a cursor and never as HTML, so no reply can load a file or an address.
"""

import functools
from dataclasses import dataclass, replace

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node
from pygments.lexers import get_lexer_by_name
from pygments.styles import get_style_by_name
from pygments.token import _TokenType
from pygments.util import ClassNotFound
from PySide6.QtCore import Qt
from PySide6.QtGui import (
    QColor,
    QFont,
    QTextBlockFormat,
    QTextCharFormat,
    QTextCursor,
    QTextDocument,
    QTextFormat,
    QTextLength,
    QTextList,
    QTextListFormat,
    QTextTable,
    QTextTableCellFormat,
    QTextTableFormat,
)

from app.ui import theme

IS_CODE, IS_RULE = (QTextFormat.Property.UserProperty + offset for offset in range(2))
PADDING = 12  # around code
_GAP = 10
_HEADING_PIXELS = {"h1": 22, "h2": 19, "h3": 17}
_ALIGNMENTS = {
    "text-align:center": Qt.AlignmentFlag.AlignHCenter,
    "text-align:right": Qt.AlignmentFlag.AlignRight,
}
# A link's definition could change text that is already settled, so definitions stay plain text.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable("reference")


def is_web_address(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


@dataclass(frozen=True)
class _Place:
    indent: int = 0
    quotes: int = 0
    tight: bool = False


class MarkdownDocument:
    def __init__(self, document: QTextDocument) -> None:
        self._document = document
        self._cursor = QTextCursor(document)
        self.reset()

    def reset(self) -> None:
        self._document.clear()
        self._settled = ""  # the start of the text, whose blocks can no longer change
        self._settled_end = 0  # where they end in the document
        self._settled_fresh = self._fresh = True  # whether the cursor's block is still unused

    def show(self, text: str, *, final: bool) -> None:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        if not text.startswith(self._settled):
            self.reset()
        tail = text[len(self._settled) :]
        blocks = Node(_PARSER.parse(tail)).children
        cursor = self._cursor
        cursor.beginEditBlock()
        cursor.setPosition(self._settled_end)
        cursor.movePosition(QTextCursor.MoveOperation.End, QTextCursor.MoveMode.KeepAnchor)
        cursor.removeSelectedText()
        self._fresh = self._settled_fresh
        for index, block in enumerate(blocks):
            # The last block is still growing, and may yet turn out to belong to the one before.
            if index == len(blocks) - 2 and index and block.map:
                self._settled += "".join(f"{line}\n" for line in tail.split("\n")[: block.map[0]])
                self._settled_end, self._settled_fresh = cursor.position(), self._fresh
            self._block(block, _Place(), complete=final or index < len(blocks) - 1)
        cursor.endEditBlock()

    def _block(self, node: Node, place: _Place, *, complete: bool) -> None:
        if node.type in ("paragraph", "heading"):
            self._paragraph(node, place)
        elif node.type in ("fence", "code_block"):
            self._code(node, place, highlight=complete)
        elif node.type in ("bullet_list", "ordered_list"):
            self._list(node, place, complete=complete)
        elif node.type == "table":
            self._table(node, place)
        elif node.type == "hr":
            layout = self._layout(place)
            layout.setProperty(IS_RULE, True)
            self._begin(layout)
            self._cursor.insertText(" ")  # An empty block beside a table would take no room.
        else:
            for child in node.children:
                self._block(child, replace(place, quotes=place.quotes + 1), complete=complete)

    def _layout(self, place: _Place) -> QTextBlockFormat:
        layout = QTextBlockFormat()
        layout.setLineHeight(5, QTextBlockFormat.LineHeightTypes.LineDistanceHeight.value)
        layout.setTopMargin(2 if place.tight else _GAP)
        layout.setIndent(place.indent)
        layout.setLeftMargin(18 * place.quotes)
        return layout

    def _begin(self, layout: QTextBlockFormat) -> None:
        if self._fresh:
            self._cursor.setBlockFormat(layout)
        else:
            self._cursor.insertBlock(layout, QTextCharFormat())
        self._fresh = False

    def _paragraph(self, node: Node, place: _Place) -> None:
        layout, style = self._layout(place), QTextCharFormat()
        if place.quotes:
            style.setForeground(theme.colour("muted"))
        if node.type == "heading":
            layout.setTopMargin(_GAP + 6)
            style.setFontWeight(QFont.Weight.DemiBold)
            style.setProperty(QTextFormat.Property.FontPixelSize, _HEADING_PIXELS.get(node.tag, 15))
        self._begin(layout)
        _inline(self._cursor, node, style)

    def _list(self, node: Node, place: _Place, *, complete: bool) -> None:
        style = QTextListFormat()
        numbered = node.type == "ordered_list"
        style.setStyle(style.Style.ListDecimal if numbered else style.Style.ListDisc)
        style.setStart(int(node.attrs.get("start", 1)))
        style.setIndent(place.indent + 1)
        items: QTextList | None = None
        for item in node.children:
            rest = item.children
            tight = place.indent > 0 or (items is not None and all(c.hidden for c in rest[:1]))
            marked = replace(place, indent=0, tight=tight)  # The list itself indents this line.
            if rest and rest[0].type == "paragraph":
                self._paragraph(rest[0], marked)
                rest = rest[1:]
            else:
                self._begin(self._layout(marked))
            if items is None:
                items = self._cursor.createList(style)
            else:
                items.add(self._cursor.block())
            for child in rest:
                inside = replace(place, indent=place.indent + 1, tight=False)
                self._block(child, inside, complete=complete)

    def _frame(self, rows: int, columns: int, place: _Place, look: QTextTableFormat) -> QTextTable:
        look.setTopMargin(_GAP)
        look.setBottomMargin(4)
        look.setLeftMargin(place.indent * self._document.indentWidth() + 18 * place.quotes)
        look.setCellSpacing(0)
        look.setBorder(0)
        if self._fresh:
            self._cursor.setBlockFormat(QTextBlockFormat())
        return self._cursor.insertTable(rows, columns, look)

    def _leave_frame(self) -> None:
        self._cursor.movePosition(QTextCursor.MoveOperation.End)
        self._cursor.setBlockFormat(QTextBlockFormat())
        self._fresh = True

    def _code(self, node: Node, place: _Place, *, highlight: bool) -> None:
        look = QTextTableFormat()
        look.setWidth(QTextLength(QTextLength.Type.PercentageLength, 100))
        look.setCellPadding(PADDING)
        look.setProperty(IS_CODE, True)
        self._frame(1, 1, place, look)
        layout = QTextBlockFormat()
        layout.setLineHeight(3, QTextBlockFormat.LineHeightTypes.LineDistanceHeight.value)
        layout.setLayoutDirection(Qt.LayoutDirection.LeftToRight)
        self._cursor.setBlockFormat(layout)
        language = "".join(node.info.split()[:1]) if highlight else ""
        for piece, ink in _coloured(node.content.removesuffix("\n"), language):
            self._cursor.insertText(piece, _code_style(ink))
        self._leave_frame()

    def _table(self, node: Node, place: _Place) -> None:
        rows = [row for section in node.children for row in section.children]
        look = QTextTableFormat()
        look.setBorderCollapse(True)
        look.setCellPadding(7)
        table = self._frame(len(rows), len(rows[0].children), place, look)
        lined = QTextTableCellFormat()
        lined.setBottomBorder(1)
        lined.setBottomBorderStyle(QTextTableFormat.BorderStyle.BorderStyle_Solid)
        lined.setBottomBorderBrush(theme.colour("border"))
        lined.setRightPadding(18)
        for y, row in enumerate(rows):
            for x, content in enumerate(row.children):
                table.cellAt(y, x).setFormat(lined)
                cursor = table.cellAt(y, x).firstCursorPosition()
                layout, style = QTextBlockFormat(), QTextCharFormat()
                if alignment := _ALIGNMENTS.get(str(content.attrs.get("style"))):
                    layout.setAlignment(alignment)
                if y == 0:
                    style.setFontWeight(QFont.Weight.DemiBold)
                cursor.setBlockFormat(layout)
                _inline(cursor, content, style)
        self._leave_frame()


def _inline(cursor: QTextCursor, node: Node, style: QTextCharFormat) -> None:
    style = QTextCharFormat(style)
    if node.type == "strong":
        style.setFontWeight(QFont.Weight.DemiBold)
    elif node.type == "em":
        style.setFontItalic(True)
    elif node.type == "s":
        style.setFontStrikeOut(True)
    elif node.type == "code_inline":
        style.merge(_code_style(None))
        style.setBackground(theme.colour("sunken"))
    elif node.type == "link" and is_web_address(address := str(node.attrs["href"])):
        style.setAnchor(True)
        style.setAnchorHref(address)
        style.setToolTip(address)  # Percent-encoded by the parser, so it holds no markup.
        style.setForeground(theme.colour("accent"))
        style.setFontUnderline(True)

    if node.type in ("softbreak", "hardbreak"):
        cursor.insertText("\u2028", style)
    elif node.type == "image":
        cursor.insertText(f"[Image: {node.content or node.attrs['src']}]", style)
    elif node.type in ("text", "code_inline"):
        cursor.insertText(node.content, style)
    else:
        for child in node.children:
            _inline(cursor, child, style)


def _code_style(ink: str | None) -> QTextCharFormat:
    style = QTextCharFormat()
    style.setFontFamilies([theme.code_family()])
    style.setProperty(QTextFormat.Property.FontPixelSize, 13)
    if ink:
        style.setForeground(QColor(f"#{ink}"))
    return style


def _coloured(code: str, language: str) -> list[tuple[str, str | None]]:
    try:
        lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return [(code, None)]
    look = theme.value("code_style")
    return [(piece, _ink(look, kind)) for kind, piece in lexer.get_tokens(code)]


@functools.cache
def _ink(look: str, kind: _TokenType) -> str | None:
    style = get_style_by_name(look)
    while not style.styles_token(kind) and kind.parent is not None:
        kind = kind.parent
    return style.style_for_token(kind)["color"]
