"""Output for people: results on standard output, everything else on standard error."""

import contextlib
import json
import re
import sys
import time
from collections.abc import Iterator, Sequence

import click
from rich import progress as bars
from rich.console import Console

from app.chat.core import Core
from app.paths import Paths
from app.progress import Progress, Step
from app.wording import size_text

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    """Keep text from a model or a file from driving the terminal."""
    return _CONTROL.sub("", text)


def say(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(inert("  ".join(map(str.ljust, row, widths)).rstrip()))


@contextlib.contextmanager
def open_core() -> Iterator[Core]:
    with Core(Paths.default()) as core:
        core.settings.load()
        if core.settings.problem:
            say(f"Note: {core.settings.problem}")
        yield core


class ProgressDisplay:
    """A bar on a terminal. Elsewhere, a line now and then, unless `quiet`."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.progress = Progress(self._show)
        self._quiet = quiet
        self._said, self._said_at = "", 0.0
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=None)

    def _show(self, step: Step) -> None:
        label = inert(step.label)
        if step.in_bytes and step.total:
            label += f" ({size_text(step.done)} of {size_text(step.total)})"
        if sys.stderr.isatty():
            self._bar.update(self._task, description=label, completed=step.done, total=step.total)
            self._bar.start()
        elif not self._quiet and (step.label != self._said or time.monotonic() > self._said_at + 3):
            self._said, self._said_at = step.label, time.monotonic()
            say(f"{label}: {step.done / step.total:.0%}" if step.total else label)

    def hide(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()
