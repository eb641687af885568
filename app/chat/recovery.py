"""Going on after the database is damaged: from a backup, and with what can still be read."""

import contextlib
import shutil
import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path

from app import backups
from app.chat.store import ConversationStore
from app.chat.transfer.archive import Chat
from app.chat.transfer.service import Imported, Transfer
from app.database import Database, check_not_newer, opening
from app.errors import UserError
from app.scratch import scratch_folder
from app.wording import counted

_UNREADABLE = (sqlite3.Error, UserError, ValueError, TypeError, LookupError)
_MOST_ROWS_WITHOUT_ONE = 10_000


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
    with contextlib.suppress(sqlite3.Error), backups.opened(path) as present:
        check_not_newer(path, present.execute("PRAGMA user_version").fetchone()[0])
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
        store, number, last = ConversationStore(source), 0, 0
        # One row at a time, by number, since a scan would end at the first bad page.
        while (number := number + 1) < last + _MOST_ROWS_WITHOUT_ONE:
            with contextlib.suppress(*_UNREADABLE):
                for row in source.rows("SELECT id FROM conversations WHERE rowid = ?", number):
                    last = number
                    if conversation := store.get(row["id"]):
                        transfer.merge(Chat(conversation, store.tree(conversation.id)), result)
    return result.messages
