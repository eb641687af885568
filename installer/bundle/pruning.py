"""Taking out of Python and Qt what Lorikeet never loads."""

import re
from collections.abc import Iterator
from pathlib import Path

from installer.bundle.steps import remove
from installer.bundle.targets import Target

_UNUSED_STDLIB = (
    *("test", "idlelib", "tkinter", "turtle*", "lib2to3", "ensurepip", "venv", "pydoc_data"),
    *("curses", "config-*", "*.orig", "cgi.py"),
)
# Several of these need libraries that are left out. readline's is under the GPL, and
# `platform` does without _wmi, which can stall on Windows and crashes Wine.
_UNUSED_EXTENSIONS = (
    *("_test*", "*_test.*", "xx*", "_xx*", "_tkinter*", "readline*", "_curses*", "_crypt.*"),
    *("nis.*", "_msi.*", "_wmi.*", "*.ico"),
)
_UNUSED_PACKAGES = (
    *("numpy/**/tests", "numpy/_core/include", "numpy/**/*.a", "numpy/**/*.lib", "numpy/f2py"),
    *("llama_cpp/server", "gguf/scripts", "shiboken6/*.lib", "**/*.pyi"),
)
_UNUSED_RUNTIME = ("**/vcamp140.dll", "**/vccorlib140.dll", "**/vcomp140.dll")
QT_MODULES = ("Core", "Gui", "Network", "Svg", "Widgets")
_QT_LIBRARIES = (*QT_MODULES, "DBus", "OpenGL", "XcbQpa", "WaylandClient")
_QT_PLUGINS = {
    "platforms": "xcb|wayland-generic|windows|cocoa|offscreen",
    "platformthemes": "xdgdesktopportal",
    "platforminputcontexts": "compose|ibus",
    "imageformats": "gif|jpeg|tiff|webp",
    "wayland-decoration-client": "adwaita|bradient",
    "wayland-shell-integration": "xdg-shell",
}


def prune(target: Target, root: Path) -> None:
    stdlib, packages = root / target.stdlib, root / target.packages
    extensions = root / "DLLs" if target.system == "windows" else stdlib / "lib-dynload"
    for folder, patterns in (
        (root, ["**/__pycache__"]),
        (stdlib, _UNUSED_STDLIB),
        (extensions, _UNUSED_EXTENSIONS),
        (packages, _UNUSED_PACKAGES),
    ):
        for pattern in patterns:
            remove(folder.glob(pattern))
    remove(_unused_qt(packages / "PySide6"))
    # Windows has one copy of the C++ runtime in a process, so only the newest is shipped.
    shipped = {library.name for library in root.glob("*.dll")}
    remove(file for file in packages.glob("shiboken6/*.dll") if file.name in shipped)
    remove(path for pattern in _UNUSED_RUNTIME for path in root.glob(pattern))


def _unused_qt(pyside: Path) -> Iterator[Path]:
    qt = pyside / "Qt" if (pyside / "Qt").is_dir() else pyside
    modules = rf"Qt({'|'.join(QT_MODULES)})\.(abi3\.so|pyd)|(lib)?pyside6\.abi3\.(?!lib).*"
    libraries = rf"(lib)?Qt6?({'|'.join(_QT_LIBRARIES)})\..*|lib(icu|xcb-).*"
    kept = {
        pyside: rf"_.*\.py|support|Qt|plugins|{modules}|{libraries}",
        qt / "lib": libraries,
        qt / "plugins": "|".join(_QT_PLUGINS),
    }
    kept.setdefault(qt, "lib|plugins")
    kept |= {qt / "plugins" / kind: rf"(lib)?q?({n}).*" for kind, n in _QT_PLUGINS.items()}
    for folder, pattern in kept.items():
        yield from (path for path in folder.glob("*") if not re.fullmatch(pattern, path.name))
