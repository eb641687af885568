"""What can be done to a conversation or a folder, for the list's menu and the menu bar."""

from functools import partial

from PySide6.QtWidgets import QWidget

from app.chat.records import Conversation
from app.ui.dialogs import NameDialog, pick_target
from app.ui.state.history import HistoryState

EXPORTS = {
    "markdown": (".md", "Markdown"),
    "json": (".json", "JSON with every branch"),
    "jsonl": (".jsonl", "Training JSONL"),
}


def rename(parent: QWidget, history: HistoryState, conversation: Conversation) -> None:
    save = partial(history.rename, conversation.id)
    NameDialog(parent, "Rename the conversation", "", conversation.title, save).open()


def move(parent: QWidget, history: HistoryState, conversation: Conversation) -> None:
    hint = "Type the name of a folder. A new name makes a new folder."
    NameDialog(
        parent,
        "Move to a folder",
        hint,
        "",
        partial(history.move, conversation.id),
        history.folders(),
    ).open()


def export(
    parent: QWidget, history: HistoryState, conversation: Conversation | None, layout: str
) -> None:
    suffix, name = EXPORTS[layout]
    stem = conversation.title.rstrip("….") if conversation else "lorikeet-chats"
    pick_target(
        parent, "Export", stem, {suffix: name}, partial(history.export, conversation, layout)
    )


def conversation_entries(
    parent: QWidget, history: HistoryState, conversation: Conversation
) -> dict[str, object]:
    folders: dict[str, object] = {
        name: partial(history.move, conversation.id, name)
        for name in history.folders()
        if name != conversation.folder
    }
    folders["New folder…"] = partial(move, parent, history, conversation)
    if conversation.folder:
        folders["No folder"] = partial(history.move, conversation.id, "")
    return {
        "Rename…": partial(rename, parent, history, conversation),
        "Unpin" if conversation.pinned else "Pin": partial(history.pin, conversation),
        "Move to": folders,
        "Export as": {
            f"{name}…": partial(export, parent, history, conversation, layout)
            for layout, (_, name) in EXPORTS.items()
        },
        "Delete": partial(history.delete, conversation),
    }


def folder_entries(parent: QWidget, history: HistoryState, folder: str) -> dict[str, object]:
    save = partial(history.rename_folder, folder)
    return {
        "Rename…": lambda: NameDialog(parent, "Rename the folder", "", folder, save).open(),
        "Remove the folder, and keep its conversations": partial(save, ""),
    }
