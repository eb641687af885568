"""`lorikeet serve` beside llama-server: total tokens a second, and memory under many adapters.

Run it on a quiet machine: python -m benchmarks.server
"""

import argparse
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from app.chat.core import Core
from app.engine import hardware
from app.engine.client import describe_build
from app.models import synthetic
from app.paths import Paths
from app.progress import Progress
from app.settings import Sampling
from benchmarks.fixtures import QWEN_05B, peer_program, shaped_model
from benchmarks.turns import SHARE, taking_turns

WORDS, REPLY, VOICES, MANY = 32, 128, 4, 100
SPEED_TARGET, MEMORY_TARGET = 0.97, 1.1
# Each client's adapter.
CASES = {"1 client": [0], "4 clients, 1 voice": [0] * 4, "4 clients, 4 voices": [0, 1, 2, 3]}
_SAMPLING = Sampling(max_tokens=REPLY, seed=1).model_dump(exclude={"stop"})
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_random = random.Random(0)


@dataclass(frozen=True)
class Running:
    address: str
    pid: int

    def ask(self, text: str, adapter: int, **fields: Any) -> int:
        """Stream a reply, and return how many tokens it had."""
        body = {
            "messages": [{"role": "user", "content": text}],
            "lora": [{"id": adapter, "scale": 1}],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        request = urllib.request.Request(
            f"{self.address}/v1/chat/completions",
            json.dumps(body | _SAMPLING | fields).encode(),
            {"Content-Type": "application/json"},
        )
        with _direct.open(request) as response:
            *_, last = (line for line in response if line.startswith(b"data: {"))
        return int(json.loads(last[6:])["usage"]["completion_tokens"])

    def speed(self, clients: Sequence[int], texts: Sequence[str]) -> float:
        began = time.perf_counter()
        with ThreadPoolExecutor(len(clients)) as pool:
            return sum(pool.map(self.ask, texts, clients)) / (time.perf_counter() - began)

    def memory(self) -> int:
        process = psutil.Process(self.pid)
        return sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))


@contextlib.contextmanager
def serving(command: Sequence[object], home: Path) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    arguments = [*map(str, command), "--port", f"{port}", "--gpu-layers", "0"]
    quiet, environment = subprocess.DEVNULL, os.environ | {"LORIKEET_HOME": str(home)}
    with subprocess.Popen(arguments, env=environment, stdout=quiet, stderr=quiet) as process:
        try:
            running = Running(f"http://127.0.0.1:{port}", process.pid)
            while process.poll() is None:
                with contextlib.suppress(OSError), _direct.open(f"{running.address}/health"):
                    break
                time.sleep(0.2)
            yield running
        finally:
            process.terminate()


def install(home: Path, count: int, rank: int) -> list[Path]:
    """Make a library, and return its adapters as the GGUF files that the engine loads."""
    shapes, files = synthetic.linear_shapes(QWEN_05B), list[Path]()
    with Core(Paths.under(home)) as core:
        model = core.models.add(shaped_model("q4_k_m"), Progress(), "base")
        for number in range(count):
            folder = synthetic.write_adapter(home / f"a{number:03}", shapes, rank, seed=number)
            adapter = core.adapters.add(folder, Progress(), models=[model])
            files += filter(None, [core.preparer.pairs(adapter, model, Progress())])
    return files


def _text() -> str:
    return " ".join("".join(_random.choices("etaoinshr", k=3)) for _ in range(WORDS))


def one_round(ours: Running, theirs: Running, clients: Sequence[int]) -> tuple[float, float]:
    texts = [_text() for _ in clients]
    with taking_turns(ours.pid, theirs.pid), ThreadPoolExecutor(2) as pool:
        mine, other = pool.map(lambda server: server.speed(clients, texts), (ours, theirs))
    return mine / SHARE, other / SHARE


def compare_speed(home: Path, ours: Sequence[object], program: Path, rounds: int) -> list[bool]:
    adapters = ",".join(map(str, install(home, VOICES, rank=16)))
    theirs = [program, "-m", shaped_model("q4_k_m"), "-t", hardware.default_threads(), "-c", 8192]
    theirs += ["--lora", adapters, "--lora-init-without-apply"]
    met = []
    with serving(ours, home) as first, serving(theirs, home) as second:
        for server in (first, second):
            for adapter in range(VOICES):
                server.ask("warm", adapter, max_tokens=2)
        for name, clients in CASES.items():
            speeds = [one_round(first, second, clients) for _ in range(rounds)]
            ratios = sorted(mine / other for mine, other in speeds)
            mine, other = map(statistics.median, zip(*speeds, strict=True))
            met.append(statistics.median(ratios) >= SPEED_TARGET)
            print(
                f"{name:20} {mine:6.1f} tok/s, llama-server {other:6.1f}: "
                f"{statistics.median(ratios):.3f}x (rounds {ratios[0]:.3f} to {ratios[-1]:.3f})",
                flush=True,
            )
    return met


def check_memory(home: Path, ours: Sequence[object]) -> bool:
    size = sum(file.stat().st_size for file in install(home, MANY, rank=4))
    with serving(ours, home) as server:
        held = []
        for number in (*range(MANY), *range(MANY)):
            server.ask(_text(), number, max_tokens=2)
            held.append(server.memory())
    early, most = held[9], max(held)
    print(
        f"memory after 10 adapters {early / 1e6:.0f} MB; at most {most / 1e6:.0f} MB over all "
        f"{MANY} ({size / 1e6:.0f} MB), twice: {most / early:.3f}x"
    )
    return most / early <= MEMORY_TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-server", type=Path, help="use this build instead of making one")
    parser.add_argument("--only", choices=["speed", "memory"])
    arguments = parser.parse_args()
    print(f"{describe_build().devices[-1].description}, {hardware.default_threads()} threads")
    ours, met = [sys.executable, "-m", "app.cli", "serve", "--model", "base"], []
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only != "memory":
            program = arguments.llama_server or peer_program("llama-server")
            met += compare_speed(Path(scratch, "speed"), ours, program, arguments.rounds)
        if arguments.only != "speed":
            met.append(check_memory(Path(scratch, "memory"), ours))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
