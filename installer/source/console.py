"""Running set-up steps with visible progress."""

import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

# Ninja counts "[12/102]" and Make prints "[ 12%]".
_BUILD_STEP = re.compile(r"^\s*\[\s*(?:(\d+)/(\d+)|(\d+)%)\]")


class SetupError(Exception):
    """Set-up cannot go on. The message says what to do."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def output_of(*command: str) -> str:
    """Return what a probing command prints, or nothing if it is missing or fails."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout


def percent_in(line: str) -> int | None:
    match = _BUILD_STEP.match(line)
    if match is None:
        return None
    done, total, percent = match.groups()
    return int(percent) if percent else 100 * int(done) // max(int(total), 1)


class _Meter:
    """One line that is rewritten on a terminal, and a line every so often in a log."""

    def __init__(self) -> None:
        self._started = self._shown = time.monotonic()
        self._live = sys.stderr.isatty()

    def show(self, text: str) -> None:
        now = time.monotonic()
        minutes, seconds = divmod(int(now - self._started), 60)
        line = f"  {minutes}:{seconds:02d}  {text[:66]}"
        if self._live:
            print(f"\r{line:<78}", end="", file=sys.stderr, flush=True)
        elif now - self._shown > 20:
            self._shown = now
            say(line)

    def clear(self) -> None:
        if self._live:
            print("\r" + " " * 78 + "\r", end="", file=sys.stderr, flush=True)


def run_step(
    title: str, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
) -> None:
    """Run a command, showing its progress and keeping its output in `log`."""
    say(f"{title}...")
    log.parent.mkdir(parents=True, exist_ok=True)
    meter = _Meter()
    with (
        log.open("w", encoding="utf-8", buffering=1) as record,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=env,
        ) as process,
    ):
        for line in process.stdout or ():
            record.write(line)
            if (percent := percent_in(line)) is not None:
                meter.show(f"[{'#' * (percent // 4):<25}] {percent}%")
            elif line.startswith(("Collecting", "Installing", "Unpacking")):
                meter.show(line.strip())
    meter.clear()
    if process.returncode:
        tail = "\n".join(log.read_text(encoding="utf-8").splitlines()[-15:])
        raise SetupError(f"{tail}\n\n{title} failed. The whole output is in {log}")
