"""Other machines' devices, through llama.cpp's RPC back end: using them, and lending our own."""

import contextlib
import ipaddress
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from app.engine.events import Build
from app.engine.jobs import Connect, Describe, Lend
from app.engine.process import EngineProcess
from app.errors import Cancelled, UserError
from app.progress import Progress

_SECONDS_TO_ANSWER = 6.0


@dataclass(frozen=True)
class Started:
    process: EngineProcess
    build: Build
    notes: tuple[str, ...]


def start_engine(
    workers: list[str],
    progress: Progress,
    on_death: Callable[[EngineProcess, str], None] | None = None,
) -> Started:
    """Start a process that knows each worker that answers, and say which did not."""
    workers, notes = list(dict.fromkeys(workers)), list[str]()
    while True:
        process = EngineProcess(on_death)
        try:
            build = process.result(Describe(), progress)
            silent = next((w for w in workers if not _connect(process, w, build, progress)), None)
            if silent is None:
                build = process.result(Describe(), progress) if workers else build
                return Started(process, build, tuple(notes))
        except BaseException:
            process.close()
            raise
        process.close()  # It may still be waiting, inside llama.cpp.
        workers.remove(silent)
        notes.append(
            f"The worker at {silent} did not answer, so it is left out. It may be off, busy with "
            "another program, or of another version."
            if build.has_rpc
            else f"This build of llama.cpp has no RPC, so the worker at {silent} is left out."
        )


def _connect(process: EngineProcess, worker: str, build: Build, progress: Progress) -> bool:
    """A worker serves one program at a time, and leaves the next waiting for ever."""
    progress.report(f"Connecting to {worker}")
    waiting = Progress()
    (timer := threading.Timer(_SECONDS_TO_ANSWER, waiting.cancel)).start()
    try:
        with progress.interrupted_by(waiting.cancel):
            return build.has_rpc and bool(process.result(Connect(worker), waiting))
    except (UserError, Cancelled):
        progress.check()
        return False
    finally:
        timer.cancel()


def free_endpoint(host: str, port: int) -> tuple[str, int]:
    """llama.cpp takes only an IPv4 address, and would not say why it cannot listen there."""
    try:
        with socket.create_server((socket.gethostbyname(host), port)) as trial:
            address, port = trial.getsockname()
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Lorikeet cannot listen on {host}, port {port} ({getattr(error, 'strerror', error)}). "
            "Choose another port, or an IPv4 address of this machine."
        ) from error
    return address, port


def is_loopback(address: object) -> bool:
    return ipaddress.ip_address(str(address)).is_loopback


@contextlib.contextmanager
def lending(process: EngineProcess, request: Lend) -> Iterator[Callable[[], str]]:
    """Enter once it is listening. What is given waits for it to end, and returns why it did."""
    ended, why = threading.Event(), list[str]()

    def serve() -> None:
        try:
            process.result(request, Progress())
        except (UserError, Cancelled) as error:
            why.append(str(error))
        ended.set()

    def wait() -> str:
        while not ended.wait(0.5):
            pass  # On Windows, Ctrl+C cannot break an endless wait.
        return "".join(why) or "llama.cpp stopped listening."

    threading.Thread(target=serve, daemon=True).start()
    own = "127.0.0.1" if request.host == "0.0.0.0" else request.host
    while True:
        with contextlib.suppress(OSError), socket.create_connection((own, request.port), 1):
            break
        if ended.wait(0.05):
            raise UserError(wait())
    yield wait
