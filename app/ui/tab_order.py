"""Tab goes through controls as they are laid out. Qt's own order is that of their making."""

from collections.abc import Iterator

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLayout, QWidget


def tab_stops(widget: QWidget) -> Iterator[QWidget]:
    if not (widget.isVisible() and widget.isEnabled()):
        return
    if widget.focusPolicy() & Qt.FocusPolicy.TabFocus and not widget.focusProxy():
        yield widget
    laid_out = list(_in_layout(widget.layout()))
    children = widget.findChildren(QWidget, options=Qt.FindChildOption.FindDirectChildrenOnly)
    loose = [child for child in children if child not in laid_out and not child.isWindow()]
    for child in (*laid_out, *sorted(loose, key=lambda child: (child.y(), child.x()))):
        yield from tab_stops(child)


def _in_layout(layout: QLayout | None) -> Iterator[QWidget]:
    for index in range(layout.count() if layout else 0):
        if layout and (item := layout.itemAt(index)):
            yield from filter(None, [item.widget()])
            yield from _in_layout(item.layout())
