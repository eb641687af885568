"""The main window: which screen is on show, shortcuts, and things dropped on it."""

from pathlib import Path

from PySide6.QtCore import QEvent, QMimeData, Qt, Signal
from PySide6.QtGui import (
    QCloseEvent,
    QDragEnterEvent,
    QDragLeaveEvent,
    QDropEvent,
    QKeySequence,
    QShortcut,
)
from PySide6.QtWidgets import QMainWindow, QStackedWidget

from app.ui import theme
from app.ui.adapter_page import AdapterPage
from app.ui.chat_page import ChatPage
from app.ui.compare_page import ComparePage
from app.ui.eval_page import EvalPage
from app.ui.library_page import LibraryPage
from app.ui.settings_page import SettingsPage
from app.ui.sidebar import Sidebar
from app.ui.state.workspace import Workspace
from app.ui.welcome_page import WelcomePage
from app.ui.widgets import label, panel, row

_PROMPT_FILES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".json")


def _sources(data: QMimeData) -> list[str]:
    """Return what was dropped, GGUFs first, since one may be the base of an adapter beside it."""
    found = [url.toLocalFile() if url.isLocalFile() else url.toString() for url in data.urls()]
    return sorted(found, key=lambda source: Path(source).suffix.lower() != ".gguf")


class Window(QMainWindow):
    closed = Signal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.sidebar = Sidebar(workspace)
        self.chat, self.welcome = ChatPage(workspace), WelcomePage(workspace)
        self.library, self.settings = LibraryPage(workspace), SettingsPage(workspace)
        self.compare, self.evaluate = ComparePage(workspace), EvalPage(workspace)
        self.adapter = AdapterPage(workspace)
        self._pages = QStackedWidget()
        for page in (
            self.chat,
            self.welcome,
            self.library,
            self.settings,
            self.compare,
            self.evaluate,
            self.adapter,
        ):
            self._pages.addWidget(page)
        self.setCentralWidget(panel("page", row(self.sidebar, self._pages, spacing=0)))
        self._drop_hint = label("Drop a model or an adapter to add it", "drop", centre=True)
        self._drop_hint.setParent(self)
        self._drop_hint.hide()
        self.setWindowTitle("Lorikeet")
        self.setWindowIcon(theme.icon("lorikeet"))
        self.setAcceptDrops(True)
        self.setMinimumSize(800, 520)
        self.resize(1120, 760)

        for keys, action in (
            ("Ctrl+N", lambda: self.sidebar.open(None)),
            ("Ctrl+,", lambda: self.show_page("settings")),
            ("Ctrl+L", lambda: self.show_page("library")),
            ("Ctrl+Q", self.close),
            ("Ctrl+E", lambda: self.show_page("evaluate")),
            ("Ctrl+I", self.chat.toggle_panel),
            ("Esc", self._stop),
        ):
            QShortcut(QKeySequence(keys), self).activated.connect(action)
        self.sidebar.page_wanted.connect(self.show_page)
        workspace.engine.settings_wanted.connect(lambda: self.show_page("settings"))
        self.adapter.page_wanted.connect(self.show_page)
        workspace.library.page_wanted.connect(self._inspect)
        workspace.compare.opened.connect(lambda: self.show_page("compare"))
        for signal in (
            workspace.library.added,
            workspace.library.tour_started,
            workspace.compare.closed,
        ):
            signal.connect(lambda *_: self.show_page("chat"))
        self.show_page("chat")

    def show_page(self, name: str) -> None:
        first_run = not self.workspace.library.models and not self.workspace.chat.conversations()
        chat = self.welcome if first_run else self.chat
        page = chat if name == "chat" else getattr(self, name)
        self._pages.setCurrentWidget(page)
        self.sidebar.setVisible(page is not self.welcome)
        self.sidebar.show_page({"adapter": "library", "compare": "chat"}.get(name, name))
        page.setFocus()

    def _inspect(self, adapter_id: str) -> None:
        self.show_page("adapter")
        self.adapter.show_adapter(adapter_id)

    def _stop(self) -> None:
        (self.workspace.compare if self.compare.isVisible() else self.workspace.chat).stop()

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.ActivationChange and self.isActiveWindow():
            self.workspace.library.refresh()
            self.workspace.library.follow_sources()
            if self.welcome.isVisible() and self.workspace.library.models:
                self.workspace.resume()
                self.show_page("chat")
        super().changeEvent(event)

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if _sources(event.mimeData()):
            event.acceptProposedAction()
            self._drop_hint.setGeometry(self.rect().adjusted(14, 14, -14, -14))
            self._drop_hint.show()
            self._drop_hint.raise_()

    def dragLeaveEvent(self, event: QDragLeaveEvent) -> None:
        self._drop_hint.hide()

    def dropEvent(self, event: QDropEvent) -> None:
        self._drop_hint.hide()
        # Never a move: a file manager would then delete the user's own files.
        event.setDropAction(Qt.DropAction.CopyAction)
        event.accept()
        for source in _sources(event.mimeData()):
            if self.evaluate.isVisible() and Path(source).suffix.lower() in _PROMPT_FILES:
                self.workspace.evaluation.open_file(Path(source))
            else:
                self.workspace.library.add(source)

    def closeEvent(self, event: QCloseEvent) -> None:
        self.closed.emit()
        super().closeEvent(event)
