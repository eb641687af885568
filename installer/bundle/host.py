"""Compiling the program that people start, which is templates/host.c on every system."""

from pathlib import Path

from installer.bundle import compilers
from installer.bundle.steps import run
from installer.bundle.targets import OLDEST_MACOS, PYTHON, TEMPLATES, Target

LIBRARIES = {
    "linux": f"lib/libpython{PYTHON}.so.1.0",
    "macos": f"lib/libpython{PYTHON}.dylib",
    "windows": f"python{PYTHON.replace('.', '')}.dll",
}


def build(target: Target, program: Path, root: str, *extra: str | Path) -> None:
    """`root` is the program folder, as seen from the folder of `program`."""
    flags = {
        "linux": ["-s", "-fPIE", "-pie", "-Wl,-z,relro,-z,now", "-ldl"],
        "macos": ["-arch", target.machine, f"-mmacosx-version-min={OLDEST_MACOS}"],
        # Python's limit on recursion counts on a stack of this size.
        "windows": ["-s", "-municode", "-D_WIN32_WINNT=0x0A00", "-Wl,--stack,8388608"],
    }[target.system]
    program.parent.mkdir(parents=True, exist_ok=True)
    places = [f'-DROOT="{root}"', f'-DLIBRARY="{LIBRARIES[target.system]}"']
    command = [compilers.program(target, "gcc"), "-O2", "-Wall", "-Werror", *places]
    run(f"Compiling {program.name}", *command, TEMPLATES / "host.c", *extra, *flags, "-o", program)
