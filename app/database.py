"""The SQLite database that the window, the commands and the server share, and its migrations."""

import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from app.errors import UserError
from app.paths import RESOURCES
from app.words import spaced


def new_id() -> str:
    return uuid.uuid4().hex


def _migrations() -> list[Path]:
    """Return the scripts in order. A released script is never edited: add the next number."""
    return sorted((RESOURCES / "migrations").glob("[0-9][0-9][0-9]_*.sql"))


class Database:
    """One connection that any thread may use."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = threading.RLock()
        self._connection = sqlite3.connect(
            path, timeout=30, isolation_level=None, check_same_thread=False
        )
        self._connection.row_factory = sqlite3.Row
        self._connection.create_function("spaced", 1, spaced, deterministic=True)
        try:
            # Switching to WAL ignores the busy timeout, so two first launches must take turns.
            with FileLock(path.with_suffix(".lock")):
                self._migrate(path)
        except BaseException:
            self._connection.close()
            raise

    def _migrate(self, path: Path) -> None:
        scripts = _migrations()
        version = self.rows("PRAGMA user_version")[0][0]
        if version > len(scripts):
            raise UserError(f"{path} was written by a newer Lorikeet. Update Lorikeet to open it.")
        self.rows("PRAGMA journal_mode = WAL")
        self.rows("PRAGMA foreign_keys = ON")
        for number, script in enumerate(scripts[version:], version + 1):
            steps = script.read_text(encoding="utf-8")
            self._connection.executescript(
                f"BEGIN IMMEDIATE; {steps}; PRAGMA user_version = {number}; COMMIT;"
            )

    def rows(self, statement: str, *values: Any) -> list[sqlite3.Row]:
        with self._lock:
            return self._connection.execute(statement, values).fetchall()

    def insert(self, table: str, **values: Any) -> None:
        """Insert a row stamped with the time. Table and column names come from our code only."""
        values = {"created_at": time.time(), **values}
        marks = ", ".join("?" * len(values))
        self.rows(f"INSERT INTO {table} ({', '.join(values)}) VALUES ({marks})", *values.values())

    def update(self, table: str, row_id: str, **values: Any) -> None:
        columns = ", ".join(f"{column} = ?" for column in values)
        self.rows(f"UPDATE {table} SET {columns} WHERE id = ?", *values.values(), row_id)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock, self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def close(self) -> None:
        with self._lock:
            self._connection.close()
