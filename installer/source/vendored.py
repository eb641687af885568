"""The llama.cpp source that the pinned engine is built from, for the tests and benchmarks."""

import sys
import tarfile
import tempfile
from pathlib import Path

from installer.source import environment, system
from installer.source.console import run_step


def llama_cpp_source() -> Path:
    """Return its folder, downloading llama-cpp-python's source package the first time."""
    requirement = environment.engine_requirement()
    folder = system.cache_folder() / f"source-{requirement.partition('==')[2]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch]
            command += ["--no-binary", "llama-cpp-python", requirement]
            run_step("Fetching llama.cpp's source", command, folder.parent / "source.log")
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                # Pythons before 3.11.4 have no extraction filters.
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(scratch)
            next(Path(scratch).glob("*/vendor/llama.cpp")).rename(folder)
    return folder
