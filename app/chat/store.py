"""Conversations in the database, each a tree of messages with one branch on show."""

import sqlite3
import textwrap
import time

from app.chat.records import Conversation, Message, ReplyDetails, VoiceChoice
from app.database import Database, new_id
from app.errors import UserError
from app.wording import well_formed

_TITLE_LENGTH = 60
_BRANCH = """
    WITH RECURSIVE branch AS (
        SELECT *, 0 AS height FROM messages WHERE id = ?
        UNION ALL
        SELECT messages.*, height + 1 FROM messages JOIN branch ON messages.id = branch.parent_id
    )
    SELECT * FROM branch ORDER BY height DESC
"""


def title_from(text: str) -> str:
    line = " ".join(text[: 4 * _TITLE_LENGTH].split())
    lines = textwrap.wrap(line, _TITLE_LENGTH) or ["New conversation"]
    return lines[0] + ("…" if len(lines) > 1 else "")


class ConversationStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[Conversation]:
        """Return the conversations, the most recently used first."""
        rows = self._database.rows("SELECT * FROM conversations ORDER BY updated_at DESC")
        return [_conversation(row) for row in rows]

    def get(self, conversation_id: str | None) -> Conversation | None:
        rows = self._database.rows("SELECT * FROM conversations WHERE id = ?", conversation_id)
        return _conversation(rows[0]) if rows else None

    def create(self, title: str, voice: VoiceChoice) -> Conversation:
        new = Conversation(new_id(), well_formed(title), voice, None, time.time())
        self._database.insert(
            "conversations",
            id=new.id,
            title=new.title,
            voice=voice.model_dump_json(),
            updated_at=new.updated_at,
        )
        return new

    def set_voice(self, conversation_id: str, voice: VoiceChoice) -> None:
        self._database.update("conversations", conversation_id, voice=voice.model_dump_json())

    def rename(self, conversation_id: str, title: str) -> None:
        self._database.update("conversations", conversation_id, title=well_formed(title))

    def delete(self, conversation_id: str) -> None:
        self._database.rows("DELETE FROM conversations WHERE id = ?", conversation_id)

    def append(
        self,
        conversation_id: str,
        parent_id: str | None,
        role: str,
        content: str,
        details: ReplyDetails | None = None,
        *,
        show: bool = True,
    ) -> Message:
        """Add a message, and show its branch. Under a parent with children, it is a new branch."""
        message = Message(new_id(), parent_id, role, well_formed(content), details=details)
        with self._database.transaction():
            if self.get(conversation_id) is None:
                raise UserError("This conversation has been deleted. Start a new one.")
            self._database.insert(
                "messages",
                id=message.id,
                conversation_id=conversation_id,
                parent_id=parent_id,
                role=role,
                content=message.content,
                details=details and details.model_dump_json(),
            )
            shown = {"leaf_id": message.id} if show else {}
            self._database.update("conversations", conversation_id, updated_at=time.time(), **shown)
        return message

    def save_reply(self, reply: Message) -> None:
        details = reply.details and reply.details.model_dump_json()
        self._database.update(
            "messages", reply.id, content=reply.content, reasoning=reply.reasoning, details=details
        )

    def branch(self, leaf_id: str | None) -> list[Message]:
        """Return the messages from the root down to `leaf_id`."""
        return [_message(row) for row in self._database.rows(_BRANCH, leaf_id)]

    def siblings(self, conversation_id: str, message: Message) -> list[str]:
        """Return the ids of a message and its alternatives, the oldest first."""
        rows = self._database.rows(
            "SELECT id FROM messages WHERE parent_id IS ? AND conversation_id = ? ORDER BY number",
            message.parent_id,
            conversation_id,
        )
        return [row["id"] for row in rows]

    def show_branch(self, conversation_id: str, message_id: str) -> None:
        """Show the newest branch that runs through a message."""
        newest = "SELECT id FROM messages WHERE parent_id = ? ORDER BY number DESC LIMIT 1"
        while rows := self._database.rows(newest, message_id):
            message_id = rows[0]["id"]
        self._database.update("conversations", conversation_id, leaf_id=message_id)


def _conversation(row: sqlite3.Row) -> Conversation:
    voice = VoiceChoice.model_validate_json(row["voice"])
    return Conversation(row["id"], row["title"], voice, row["leaf_id"], row["updated_at"])


def _message(row: sqlite3.Row) -> Message:
    details = ReplyDetails.model_validate_json(row["details"]) if row["details"] else None
    return Message(
        row["id"], row["parent_id"], row["role"], row["content"], row["reasoning"], details
    )
