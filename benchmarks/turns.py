"""Comparing two programs on a machine whose speed drifts.

On a shared host, two runs of one program a few seconds apart can differ by a third. Here both
programs run at once but take turns of a twentieth of a second, so that any drift falls on both.
Each gets the whole machine for half of the time, and so runs at half of its speed.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

import psutil

SHARE = 0.5
_TURN_SECONDS = 0.05


@contextlib.contextmanager
def taking_turns(first_pid: int, second_pid: int) -> Iterator[None]:
    """Each program's child processes stop and go with it."""
    programs = [
        [process, *process.children(recursive=True)]
        for process in map(psutil.Process, (first_pid, second_pid))
    ]
    done = threading.Event()

    def alternate() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while not done.is_set():
                for process in programs[0]:
                    process.suspend()
                for process in programs[1]:
                    process.resume()
                time.sleep(_TURN_SECONDS)
                programs.reverse()
        for process in (*programs[0], *programs[1]):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    thread = threading.Thread(target=alternate)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
