"""Going on after the database is damaged: from a backup, and with what can still be read."""

import contextlib
import shutil
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from app import backups
from app.chat.records import Message
from app.chat.store import ConversationStore, conversation_of, message_of
from app.chat.transfer.archive import Chat
from app.chat.transfer.service import Imported, Transfer
from app.database import Database, check_not_newer, opening
from app.errors import UserError
from app.scratch import scratch_folder
from app.wording import counted

_UNREADABLE = (sqlite3.Error, UserError, ValueError, TypeError, LookupError, OverflowError)
_MOST_FAILURES_IN_A_ROW = 10_000


@dataclass(frozen=True)
class Restored:
    backup_time: str | None
    rescued: int
    kept_in: Path

    def __str__(self) -> str:
        start = f"The backup of {self.backup_time} is" if self.backup_time else "A new database is"
        return (
            f"{start} in use, with {counted(self.rescued, 'more message')} from the damaged one. "
            f"That is kept in {self.kept_in}. Add again any model or adapter that is not listed."
        )


def restore(path: Path) -> Restored:
    """The new database is made whole on the side, and the old one is moved and never changed."""
    backup = next(filter(backups.is_sound, backups.backups_of(path)), None)
    aside = path.with_name(f"damaged-{time.strftime('%Y-%m-%d-%H%M%S')}-{time.time_ns() % 1000}")
    # The log goes first, since it must never meet another database.
    files = [file for end in ("-wal", "-shm", "") if (file := Path(f"{path}{end}")).exists()]
    with opening(path), scratch_folder(path.parent) as scratch:
        new, old = scratch / "new" / path.name, scratch / path.name
        new.parent.mkdir()
        if backup:
            shutil.copyfile(backup, new)
        for file in files:
            shutil.copyfile(file, scratch / file.name)
        with contextlib.suppress(sqlite3.Error), backups.opened(old) as present:
            check_not_newer(path, present.execute("PRAGMA user_version").fetchone()[0])
        with contextlib.closing(Database(new, backs_up=False)) as database:
            rescued = _rescue(old, database)
        aside.mkdir()
        try:
            for file in files:
                file.rename(aside / file.name)
        except PermissionError as error:
            raise UserError("The database is in use. Close Lorikeet, and try again.") from error
        new.rename(path)
    return Restored(backups.made_at(backup) if backup else None, rescued, aside)


def _rescue(damaged: Path, database: Database) -> int:
    transfer, result = Transfer(database, ConversationStore(database)), Imported()
    with (
        contextlib.suppress(*_UNREADABLE),
        contextlib.closing(Database(damaged, backs_up=False, as_it_is=True)) as source,
    ):
        # With this, SQLite reads a file that is cut short.
        source.rows("PRAGMA writable_schema = ON")
        messages: dict[str, list[Message]] = defaultdict(list)
        for row in _readable(source, "messages"):
            with contextlib.suppress(*_UNREADABLE):
                if row["deleted_at"] is None:
                    messages[row["conversation_id"]].append(message_of(row))
        chats = {chat.id: chat for chat in ConversationStore(database).all()}
        for row in _readable(source, "conversations"):
            with contextlib.suppress(*_UNREADABLE):
                if row["deleted_at"] is None:
                    chats[row["id"]] = conversation_of(row)
        for chat in chats.values():
            with contextlib.suppress(*_UNREADABLE):
                transfer.merge(Chat(chat, messages[chat.id]), result)
        _copy_small_tables(source, database)
    return result.messages


def _copy_small_tables(source: Database, database: Database) -> None:
    with contextlib.suppress(*_UNREADABLE), database.transaction():
        folders = source.rows("SELECT path FROM models_folder")
        database.rows("DELETE FROM models_folder")
        for (folder,) in folders:
            database.rows("INSERT INTO models_folder VALUES (?)", folder)
    for table in ("voices", "drafts"):
        for row in _readable(source, table):
            with contextlib.suppress(*_UNREADABLE):
                database.rows(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", *row)


def _readable(source: Database, table: str) -> Iterator[sqlite3.Row]:
    """Step over bad pages, where a scan would end."""
    following = f"SELECT rowid FROM {table} WHERE rowid >= ? ORDER BY rowid LIMIT 1"
    number = failures = 0
    while failures < _MOST_FAILURES_IN_A_ROW:
        try:
            if not (found := source.rows(following, number := number + 1)):
                return
            number = max(number, found[0][0])
            yield from source.rows(f"SELECT * FROM {table} WHERE rowid = ?", number)
            failures = 0
        except _UNREADABLE:
            failures += 1
