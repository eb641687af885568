"""An installed Lorikeet beside this checkout, whose engine was built for this very CPU.

Run it on a quiet machine: python -m benchmarks.installed /usr/bin/lorikeet
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import serving

WORDS, REPLY, ROUNDS, TARGET = 100, 96, 5, 0.95


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the installed `lorikeet`")
    command = [parser.parse_args().program, *serving.UNGUESSING[3:]]
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("installed", "source"):
            serving.install_random(Path(scratch, name), count=1, rank=4)
        with (
            serving.serving(command, Path(scratch, "installed")) as installed,
            serving.serving(serving.UNGUESSING, Path(scratch, "source")) as source,
        ):
            asks = (
                partial(serving.Running.ask, chat=chat, adapters=[], max_tokens=REPLY)
                for chat in map(serving.random_words, [WORDS] * (ROUNDS + 1))
            )
            _, *rounds = [serving.side_by_side(installed, source, ask) for ask in asks]
    report = partial(serving.report, target=TARGET, unit="tok/s", peer="from source")
    report("reading", [(ours.reading, theirs.reading) for ours, theirs in rounds])
    return int(not report("decoding", [(a.decoding, b.decoding) for a, b in rounds]))


if __name__ == "__main__":
    sys.exit(main())
