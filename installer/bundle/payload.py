"""The program folder that every installer carries: Python, the packages, the app and the engine."""

import shutil
from pathlib import Path

from installer.bundle import conda, notices, pruning
from installer.bundle.steps import remove, run
from installer.bundle.targets import OLDEST_MACOS, Target, cache
from installer.source.environment import ROOT


def assemble(target: Target, root: Path, engine: list[Path]) -> None:
    """Fill `root` with all but the program that starts it. `engine` is folders of libraries."""
    runtime = conda.runtime(target)
    for package in runtime:
        _take_runtime(target, package, root)
    _install_packages(target, root / target.packages)
    for folder in engine:
        shutil.copytree(folder, root / target.engine, symlinks=True, dirs_exist_ok=True)
    notices.write_notices(target, root, runtime)
    pruning.prune(target, root)


def _take_runtime(target: Target, package: Path, root: Path) -> None:
    for folder in (target.stdlib, "DLLs"):
        if (package / folder).is_dir():
            shutil.copytree(package / folder, root / folder, symlinks=True, dirs_exist_ok=True)
    place = root if target.system == "windows" else root / "lib"
    if package.name.startswith("xcb-"):  # Qt looks for libraries in its own folder only.
        place = root / target.packages / "PySide6" / "Qt" / "lib"
    place.mkdir(parents=True, exist_ok=True)
    for pattern in ("*.dll", "Library/bin/*.dll", "lib/*.so.*", "lib/*.dylib"):
        for library in package.glob(pattern):
            shutil.copy(library, place, follow_symlinks=False)
    if package.name.startswith("libgomp-"):  # Its package leaves this link for another to make.
        (place / "libgomp.so.1").symlink_to(next(place.glob("libgomp.so.1.*")).name)


def _install_packages(target: Target, folder: Path) -> None:
    """pip would choose dependencies for this machine. uv chooses them for the target."""
    run(
        f"Installing the packages for {target.name}",
        *(conda.tool("uv"), "pip", "install", ROOT, "--target", folder, "--link-mode", "copy"),
        *("--python", conda.tool("python"), "--python-platform", target.wheels),
        *("--constraints", (ROOT / "constraints.txt").as_uri(), "--refresh-package", "lorikeet"),
        *("--only-binary", ":all:", "--no-binary", "llama-cpp-python", "--no-binary", "lorikeet"),
        *("--config-settings-package", "llama-cpp-python:wheel.cmake=false"),
        env={"MACOSX_DEPLOYMENT_TARGET": OLDEST_MACOS, "UV_CACHE_DIR": str(cache() / "uv")},
    )
    remove([folder / "bin", folder / ".lock"])
    for name in (
        "direct_url.json",
        "uv_cache.json",
        "uv_build.json",
    ):  # They hold our paths.
        remove(folder.glob(f"*.dist-info/{name}"))


def compile_modules(target: Target, root: Path) -> None:
    """Installers change files' times, so the compiled modules must not depend on those."""
    run(
        f"Compiling the modules for {target.name}",
        *(conda.tool("python"), "-I", "-m", "compileall", "-q", "-j0", "-s", root),
        *("--invalidation-mode", "unchecked-hash", root / target.stdlib),
    )
