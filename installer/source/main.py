"""The command line of `run.py`."""

import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from installer.source import backends, environment, system
from installer.source.console import SetupError, say

_CHECKS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])


def main(arguments: list[str], usage: str | None) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(usage)
        return 0
    try:
        backend, arguments = take_backend(arguments)
        command = arguments[0] if arguments else ""
        if command in ("", "setup", "test") or "--self-test" in arguments:
            system.ensure_window_libraries(for_tests=command == "test")
        environment.prepare(backend, dev=command in ("test", "check"))
    except (SetupError, OSError) as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        say("\nStopped. Run this script again to go on.")
        return 130

    if command == "setup":
        say(f"Ready. The command is {environment.program('lorikeet')}")
        return 0
    if command == "check":
        return max(abs(_run(check, environment.ROOT)) for check in _CHECKS)
    if command == "test":
        return _run(["python", "-m", "pytest", *arguments[1:]], environment.ROOT)
    return _run(["lorikeet", *arguments])


def take_backend(arguments: list[str]) -> tuple[str | None, list[str]]:
    backend = os.environ.get("LORIKEET_BACKEND") or None
    if arguments and arguments[0].startswith("--backend="):
        backend, arguments = arguments[0].partition("=")[2], arguments[1:]
    elif arguments[:1] == ["--backend"]:
        backend, arguments = "".join(arguments[1:2]), arguments[2:]
    if backend is not None and backend.lower() not in backends.CHOICES:
        raise SetupError(f"'{backend}' is no back end. Choose from {', '.join(backends.CHOICES)}.")
    return backend and backend.lower(), arguments


def _run(command: Sequence[str], folder: Path | None = None) -> int:
    with subprocess.Popen([environment.program(command[0]), *command[1:]], cwd=folder) as process:
        # Ctrl+C reaches the program too, and it decides how to end.
        previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        code = process.wait()
    signal.signal(signal.SIGINT, previous)
    return code
