"""The C and C++ compiler for each target."""

import sys
from pathlib import Path

from installer.bundle import conda
from installer.bundle.targets import Target
from installer.source import system
from installer.source.console import SetupError, output_of

_MINGW = system.Need(
    "x86_64-w64-mingw32-g++-posix",
    ("g++-mingw-w64-x86-64-posix", "mingw64-gcc-c++", "mingw-w64-gcc", "mingw64-cross-gcc-c++"),
)


def program(target: Target, name: str) -> str:
    """Return gcc, g++, strip or the like."""
    if target.system == "windows":
        return f"x86_64-w64-mingw32-{name}{'-posix' * (name in ('gcc', 'g++'))}"
    if target.system == "linux":
        return str(conda.tool(f"x86_64-conda-linux-gnu-{name}"))
    return {"gcc": "clang", "g++": "clang++"}.get(name, name)


def ensure(target: Target) -> None:
    if (target.system == "macos") != (sys.platform == "darwin") or sys.platform == "win32":
        host = "a Mac" if target.system == "macos" else "Linux"
        raise SetupError(f"The installer for {target.name} is built on {host}.")
    system.ensure_compiler()
    if target.system == "windows":
        system.ensure_programs([_MINGW])


def mingw_runtime(target: Target) -> list[Path]:
    names = ("libgcc_s_seh-1.dll", "libstdc++-6.dll", "libwinpthread-1.dll")
    return [Path(output_of(program(target, "g++"), f"-print-file-name={n}").strip()) for n in names]
