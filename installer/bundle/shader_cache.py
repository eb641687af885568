"""Stands in for glslc, so that the Linux and Windows engines share one compiling of the shaders.

Arguments: the cache folder, glslc, and then glslc's own.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path


def compile_shader(cache: Path, glslc: str, arguments: list[str]) -> int:
    output = arguments[arguments.index("-o") + 1] if "-o" in arguments else "-"
    if output == "-":  # CMake is asking what glslc can do.
        return subprocess.call([glslc, *arguments])
    if "-MF" in arguments:  # The cache is of one version of the source, so no header changes.
        at = arguments.index("-MF")
        Path(arguments[at + 1]).write_text(f"{output}:\n", encoding="utf-8")
        arguments = [a for a in arguments[:at] + arguments[at + 2 :] if a != "-MD"]
    kept = cache / hashlib.sha256(repr([a for a in arguments if a != output]).encode()).hexdigest()
    if kept.exists():
        shutil.copyfile(kept, output)
    elif code := subprocess.call([glslc, *arguments]):
        return code
    else:
        Path(shutil.copyfile(output, f"{kept}.{os.getpid()}")).replace(kept)
    return 0


if __name__ == "__main__":
    sys.exit(compile_shader(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
