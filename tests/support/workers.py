"""Real devices to put layers on: this machine's GPUs, or workers on loopback."""

import contextlib
import re
import subprocess

import psutil

from tests.support.commands import LORIKEET


class Worker:
    def __init__(self, process):
        self.process, self.said = process, ""
        while not (found := re.search(r"Listening at (\S+)", self.said)):
            line = process.stderr.readline()
            assert line, self.said
            self.said += line
        self.address = found[1]

    def kill(self):
        for child in psutil.Process(self.process.pid).children():
            child.kill()
        self.process.wait(20)


@contextlib.contextmanager
def worker(*arguments):
    command = [LORIKEET, "worker", "--port", "0", "--threads", "1", "--devices", "cpu", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Worker(process)
        finally:
            process.terminate()
