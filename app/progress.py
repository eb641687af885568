"""How long work reports its progress, and how it is told to stop."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from app.errors import Cancelled


@dataclass(frozen=True)
class Step:
    """Where some work stands. A `total` of 0 means that its length is unknown."""

    label: str
    done: float = 0
    total: float = 0
    in_bytes: bool = False


class Progress:
    """Handed to blocking work. `cancel` may be called from any thread."""

    def __init__(self, listener: Callable[[Step], None] | None = None) -> None:
        self._listener = listener
        self._lock = threading.RLock()
        self._interrupts: list[Callable[[], None]] = []
        self.cancelled = False

    def report(self, label: str, done: float = 0, total: float = 0, in_bytes: bool = False) -> None:
        if self._listener:
            self._listener(Step(label, done, total, in_bytes))

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            for interrupt in self._interrupts:
                interrupt()

    @contextmanager
    def interrupted_by(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Have `interrupt` called on a cancel, for work that waits and so cannot `check`."""
        with self._lock:
            self._interrupts.append(interrupt)
            if self.cancelled:
                interrupt()
        try:
            yield
        finally:
            with self._lock:
                self._interrupts.remove(interrupt)
