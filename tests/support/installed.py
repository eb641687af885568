"""Running what an installer has installed."""

import json
import shutil
import subprocess

from installer.bundle.main import DIST, MOST_BYTES
from installer.source.environment import ROOT

STEPS = ["make a model", "generate", "swap an adapter", "open the window"]


def sh(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, timeout=1500, **options)
    out, err = (text.decode(errors="replace") for text in (done.stdout, done.stderr))
    assert done.returncode == 0, f"{command}\n{out[-3000:]}\n{err[-3000:]}"
    return out


def download(target, ending):
    """Return a file in dist/, once its size and checksum have been checked."""
    assert f"{target.stem}{ending}: OK" in sh("sha256sum", "-c", f"{target.stem}.sha256", cwd=DIST)
    file = DIST / f"{target.stem}{ending}"
    assert file.stat().st_size <= MOST_BYTES
    return file


def self_test(lorikeet):
    report = json.loads(lorikeet("doctor", "--self-test", "--json"))
    assert report["self_test"] == dict.fromkeys(STEPS, "ok")
    return report


def copy_driver(folder):
    """Put what drives the window where a Python outside the checkout finds it."""
    for name in ("tests/ui/main_job.py", "tests/support/driving.py", "tests/installed/offload.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)


def main_job(python, model):
    for stage in (["first", model], ["second"]):
        assert python("-m", "tests.ui.main_job", *stage).strip() == "done"
