"""Building llama-cpp-python once for this CPU and GPU, and caching the wheel."""

import hashlib
import os
import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path

from installer.source import backends, system
from installer.source.console import SetupError, output_of, run_step, say

RPC_DEFINES = {"GGML_RPC": "ON", "GGML_RPC_RDMA": "OFF"}
_WITHOUT_COMMON = Path(__file__).with_name("without_common.cmake")


def cmake_defines(backend: str) -> dict[str, str]:
    defines = {"GGML_NATIVE": "ON", "LLAMA_OPENSSL": "OFF"} | RPC_DEFINES
    if backend != "cpu":
        defines[backends.CMAKE_OPTIONS[backend]] = "ON"
    if backend == "cuda" and (compiler := backends.cuda_compiler()):
        defines["CMAKE_CUDA_COMPILER"] = Path(compiler).as_posix()
    return defines


def _processor() -> str:
    """Describe the CPU, so that a home folder shared between machines keeps a build for each."""
    if sys.platform == "linux":
        text = Path("/proc/cpuinfo").read_text(errors="replace")
        match = re.search(r"^(?:flags|Features)\s*:(.*)$", text, re.MULTILINE)
        return match[1] if match else ""
    return output_of("sysctl", "-n", "machdep.cpu.brand_string") or platform.processor()


def build_folder(requirement: str, backend: str) -> Path:
    recipe = [requirement, cmake_defines(backend), os.environ.get("CMAKE_ARGS", "")]
    machine = [sys.platform, platform.machine(), _processor()]
    key = hashlib.sha256(repr([recipe, machine]).encode()).hexdigest()[:12]
    return system.cache_folder() / f"engine-{backend}-{key}"


def wheel(python: Path, requirement: str, choice: str) -> Path:
    """Return the engine's wheel, building it if need be.

    A back end that was found rather than asked for gives way to the next when it fails to build.
    """
    *preferred, last = backends.candidates() if choice == "auto" else [choice]
    for backend in preferred:
        failed = build_folder(requirement, backend) / "failed"
        if not failed.exists():
            try:
                return _cached_or_built(python, requirement, backend)
            except SetupError as error:
                say(str(error))
                if "Configuring" in failed.with_name("build.log").read_text(encoding="utf-8"):
                    failed.touch()  # A download that failed before CMake ran is worth retrying.
        say(f"The {backend} back end did not build here. To try again: run.py --backend {backend}")
    return _cached_or_built(python, requirement, last)


def _cached_or_built(python: Path, requirement: str, backend: str) -> Path:
    folder = build_folder(requirement, backend)
    if cached := next(folder.glob("*.whl"), None):
        return cached
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.log").touch()
    system.ensure_compiler()
    if advice := backends.advice(backend):
        say(advice)
    defines = cmake_defines(backend) | {"CMAKE_PROJECT_INCLUDE": _WITHOUT_COMMON.as_posix()}
    env = {"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count() or 2), **os.environ}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        command = [str(python), "-m", "pip", "wheel", "-v", "--no-deps", "--no-cache-dir"]
        command += ["--no-binary", "llama-cpp-python", "--wheel-dir", scratch, requirement]
        command += ["--config-settings=cmake.verbose=false"]
        command += [f"--config-settings=cmake.define.{k}={v}" for k, v in defines.items()]
        title = f"Building the engine for this machine ({backend}; once, and it takes minutes)"
        run_step(title, command, folder / "build.log", env)
        built = Path(shutil.move(next(Path(scratch).glob("*.whl")), folder))
    (folder / "failed").unlink(missing_ok=True)
    return built
