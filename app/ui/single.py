"""One window for each data folder: a second launch asks the first to come forward."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator

from filelock import FileLock, Timeout
from PySide6.QtNetwork import QLocalServer, QLocalSocket

from app.errors import UserError
from app.paths import Paths

_PATIENCE_SECONDS = 10


@contextlib.contextmanager
def sole_window(paths: Paths, come_forward: Callable[[], object]) -> Iterator[bool]:
    """Give True if this is the only window, and False once the one before has been raised."""
    name = f"lorikeet-{hashlib.sha256(bytes(paths.data.resolve())).hexdigest()[:16]}"
    paths.data.mkdir(parents=True, exist_ok=True)
    lock = FileLock(paths.data / "window.lock")
    if not _lock_or_knock(lock, name):
        yield False
        return

    def answer() -> None:
        while knock := server.nextPendingConnection():
            knock.close()
            knock.deleteLater()
            come_forward()

    server = QLocalServer()
    server.setSocketOptions(QLocalServer.SocketOption.UserAccessOption)
    server.newConnection.connect(answer)
    QLocalServer.removeServer(name)  # We hold the lock, so one that is there was left by a crash.
    server.listen(name)
    try:
        yield True
    finally:
        server.close()
        lock.release()


def _lock_or_knock(lock: FileLock, name: str) -> bool:
    """The other window may be still starting, or already closing, so try both in turn."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=0)
            return True
        knock = QLocalSocket()
        knock.connectToServer(name)
        if knock.waitForConnected(500):
            knock.disconnectFromServer()
            return False
        time.sleep(0.1)
    raise UserError("Lorikeet is open already, and does not answer. Close it, and try again.")
