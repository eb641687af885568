"""Which libraries a program folder needs from the system."""

import re
import shutil
import subprocess
from pathlib import Path

from installer.bundle import compilers
from installer.bundle.steps import files_in
from installer.bundle.targets import Target

_MAGIC = {
    "linux": (b"\x7fELF",),
    "windows": (b"MZ",),
    "macos": (b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"),
}
_NAMED = {
    "linux": r"^ +NEEDED +(\S+)",
    "windows": r"^\tDLL Name: (\S+)",
    "macos": r"cmd LC_LOAD_DYLIB\n.*\n +name (.+) \(offset",
}


def binaries(target: Target, root: Path) -> list[Path]:
    def is_binary(file: Path) -> bool:
        with file.open("rb") as content:
            return content.read(4).startswith(_MAGIC[target.system])

    return list(filter(is_binary, files_in(root)))


def outside_needs(target: Target, root: Path) -> dict[str, list[Path]]:
    """Return each library that is imported and not shipped, with the files that import it."""
    fold = str.lower if target.system == "windows" else str
    shipped = {fold(path.name) for path in root.rglob("*") if path.is_file()}
    objdump = compilers.program(target, "objdump")
    if target.system == "macos":  # On a Mac, objdump is LLVM's.
        objdump = shutil.which("llvm-objdump") or objdump
    needs: dict[str, list[Path]] = {}
    for file in binaries(target, root):
        headers = subprocess.check_output([objdump, "-p", file], text=True, errors="replace")
        for name in re.findall(_NAMED[target.system], headers, re.MULTILINE):
            if name.startswith("/") or fold(name.rpartition("/")[2]) not in shipped:
                needs.setdefault(fold(name), []).append(file)
    return needs
