"""The list of conversations, and the ways to the other screens."""

from datetime import date, datetime

from PySide6.QtCore import QPoint, QRect, QSize, Qt, Signal
from PySide6.QtGui import QFont, QKeySequence, QPainter, QShortcut
from PySide6.QtWidgets import (
    QFrame,
    QListWidget,
    QListWidgetItem,
    QMenu,
    QStyle,
    QStyledItemDelegate,
)

from app.chat.records import Conversation
from app.ui import theme
from app.ui.dialogs import ConfirmDialog
from app.ui.painting import Index, ItemOption, paint_plate, paint_text
from app.ui.state.workspace import Workspace
from app.ui.widgets import STRETCH, Button, Glyph, column, label, row

_ID, _VOICE = Qt.ItemDataRole.UserRole, Qt.ItemDataRole.AccessibleDescriptionRole


def _period(conversation: Conversation) -> str:
    days = (date.today() - datetime.fromtimestamp(conversation.updated_at).date()).days
    return (
        "Today" if days < 1 else "Yesterday" if days < 2 else "This week" if days < 7 else "Earlier"
    )


class _Delegate(QStyledItemDelegate):
    def sizeHint(self, option: ItemOption, index: Index) -> QSize:
        return QSize(0, 52 if index.data(_VOICE) else 36)

    def paint(self, painter: QPainter, option: ItemOption, index: Index) -> None:
        box = option.rect.adjusted(0, 1, 0, -1)
        line = QRect(box.left() + 11, box.top() + 7, box.width() - 20, 20)
        painter.save()
        if index.data(_ID) is None:
            heading = theme.font(12, QFont.Weight.DemiBold)
            paint_text(painter, line.translated(0, 5), index.data(), heading, "muted")
        else:
            if option.state & QStyle.StateFlag.State_Selected:
                paint_plate(painter, box, "selected")
            elif option.state & (
                QStyle.StateFlag.State_MouseOver | QStyle.StateFlag.State_HasFocus
            ):
                paint_plate(painter, box, "hover")
            paint_text(painter, line, index.data(), theme.font(14), "text")
            voice = theme.font(12, QFont.Weight.Medium)
            paint_text(painter, line.translated(0, 18), index.data(_VOICE), voice, "accent")
        painter.restore()


class Sidebar(QFrame):
    page_wanted = Signal(str)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._chat, self._library = workspace.chat, workspace.library
        self._voice = workspace.voice
        self._page = "chat"
        self.new_chat = Button("New chat", lambda: self.open(None), icon="plus")
        self.list = QListWidget()
        self.list.setAccessibleName("Conversations")
        self.list.setItemDelegate(_Delegate(self.list))
        self.list.setMouseTracking(True)
        self.list.setVerticalScrollMode(QListWidget.ScrollMode.ScrollPerPixel)
        self.list.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.list.setEditTriggers(QListWidget.EditTrigger.EditKeyPressed)
        self.pages = {name: self._page_button(name) for name in ("library", "evaluate", "settings")}
        brand = row(Glyph("lorikeet", size=26), label("Lorikeet", "heading"), STRETCH, margins=6)
        ways = column(*self.pages.values(), spacing=2)
        self.setLayout(column(brand, self.new_chat, self.list, ways, margins=10))
        self.setProperty("kind", "sidebar")
        self.setFixedWidth(248)

        for signal in (self.list.itemClicked, self.list.itemActivated):
            signal.connect(self._open_item)
        self.list.itemChanged.connect(self._renamed)
        self.list.customContextMenuRequested.connect(self._show_menu)
        delete = QShortcut(QKeySequence.StandardKey.Delete, self.list)
        delete.setContext(Qt.ShortcutContext.WidgetShortcut)
        delete.activated.connect(lambda: self._confirm_delete(self.list.currentItem()))
        # Queued, because the list is rebuilt, and a click on one of its items may be the cause.
        self._chat.list_changed.connect(self._fill, Qt.ConnectionType.QueuedConnection)
        self._library.changed.connect(self._fill, Qt.ConnectionType.QueuedConnection)
        self._fill()

    def _page_button(self, name: str) -> Button:
        button = Button(name.capitalize(), lambda: self.page_wanted.emit(name), "nav", name)
        button.setCheckable(True)
        return button

    def show_page(self, page: str) -> None:
        self._page = page
        for name, button in self.pages.items():
            button.setChecked(name == page)
        if page != "chat":
            self.list.clearSelection()

    def open(self, conversation_id: str | None) -> None:
        self.page_wanted.emit("chat")
        self._chat.open(conversation_id)

    def _open_item(self, item: QListWidgetItem) -> None:
        if item.data(_ID):
            self.open(item.data(_ID))

    def _fill(self) -> None:
        scrolled, period = self.list.verticalScrollBar().value(), None
        self.list.clear()
        for conversation in self._chat.conversations():
            if period != (period := _period(conversation)):
                heading = QListWidgetItem(period)
                heading.setFlags(Qt.ItemFlag.NoItemFlags)
                self.list.addItem(heading)
            item = QListWidgetItem(conversation.title)
            item.setData(_ID, conversation.id)
            item.setData(_VOICE, self._voice.label(conversation.voice))
            item.setFlags(item.flags() | Qt.ItemFlag.ItemIsEditable)
            self.list.addItem(item)
            if conversation.id == self._chat.conversation_id and self._page == "chat":
                self.list.setCurrentItem(item)
        self.list.doItemsLayout()
        self.list.verticalScrollBar().setValue(scrolled)

    def _renamed(self, item: QListWidgetItem) -> None:
        self._chat.rename(item.data(_ID), item.text())

    def _show_menu(self, point: QPoint) -> None:
        item = self.list.itemAt(point)
        if item and item.data(_ID):
            self.list.setCurrentItem(item)
            menu = QMenu(self)
            menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
            menu.addAction("Rename", lambda: self.list.edit(self.list.currentIndex()))
            menu.addAction("Delete…", lambda: self._confirm_delete(self.list.currentItem()))
            menu.popup(self.list.viewport().mapToGlobal(point))

    def _confirm_delete(self, item: QListWidgetItem | None) -> None:
        if item and (conversation_id := item.data(_ID)):
            text = f"“{item.text()}” and all of its messages will be gone for good."
            ConfirmDialog(
                self,
                "Delete this conversation?",
                text,
                "Delete",
                lambda: self._chat.delete(conversation_id),
            ).open()
