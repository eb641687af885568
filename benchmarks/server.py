"""`lorikeet serve` beside llama-server: total tokens a second, and memory under many adapters.

Run it on a quiet machine: python -m benchmarks.server
"""

import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import serving
from benchmarks.fixtures import shaped_model
from benchmarks.turns import SHARE

WORDS, REPLY, VOICES, MANY = 16, 64, 4, 100
SPEED_TARGET, MEMORY_TARGET = 0.97, 1.1
# Each client's adapter.
CASES = {"1 client": [0], "4 clients, 1 voice": [0] * 4, "4 clients, 4 voices": [0, 1, 2, 3]}


def speed(clients: Sequence[tuple[str, int]], server: serving.Running) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(len(clients)) as pool:
        replies = pool.map(lambda c: server.ask(c[0], [c[1]], max_tokens=REPLY), clients)
        return sum(reply.written for reply in replies) / (time.perf_counter() - began) / SHARE


def compare_speed(home: Path, program: Path, rounds: int) -> list[bool]:
    files = serving.install_random(home, VOICES, rank=16)
    command, met = serving.peer(program, shaped_model("q4_k_m"), files), []
    with (
        serving.serving(serving.UNGUESSING, home) as ours,
        serving.serving(command, home) as theirs,
    ):
        for server in (ours, theirs):
            for adapter in range(VOICES):
                server.ask("warm", [adapter], max_tokens=2)
        for name, voices in CASES.items():
            loads = (
                [(serving.random_words(WORDS), voice) for voice in voices] for _ in range(rounds)
            )
            speeds = [serving.side_by_side(ours, theirs, partial(speed, load)) for load in loads]
            met.append(serving.report(name, speeds, SPEED_TARGET, "tok/s"))
    return met


def check_memory(home: Path) -> bool:
    size = sum(file.stat().st_size for file in serving.install_random(home, MANY, rank=4))
    with serving.serving(serving.OURS, home) as server:
        held = []
        for number in range(MANY):
            server.ask("hi", [number], max_tokens=1)
            held.append(sum(process.memory_info().rss for process in server.processes()))
    early, most = held[9], max(held)
    print(
        f"memory after 10 adapters {early / 1e6:.0f} MB; at most {most / 1e6:.0f} MB over all "
        f"{MANY} ({size / 1e6:.0f} MB): {most / early:.3f}x"
    )
    return most / early <= MEMORY_TARGET


def main() -> int:
    program, rounds, parts = serving.options(__doc__, ["speed", "memory"])
    with tempfile.TemporaryDirectory() as scratch:
        met = compare_speed(Path(scratch, "speed"), program, rounds) if "speed" in parts else []
        met += [check_memory(Path(scratch, "memory"))] if "memory" in parts else []
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
