"""The virtual environment, brought up to date only when its inputs change."""

import hashlib
import json
import sys
import tomllib
from pathlib import Path

from installer.source import engine, system
from installer.source.console import output_of, run_step

ROOT = Path(__file__).resolve().parents[2]
_FOLDER = ROOT / ".venv"
_STATE = _FOLDER / "lorikeet-setup.json"


def program(name: str) -> Path:
    if sys.platform == "win32":
        return _FOLDER / "Scripts" / f"{name}.exe"
    return _FOLDER / "bin" / name


def engine_requirement() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return str(next(d for d in project["dependencies"] if d.startswith("llama-cpp-python")))


def prepare(backend: str | None, *, dev: bool) -> None:
    """Make the environment ready. Without a `backend`, the last one chosen is kept."""
    python = program("python")
    pip = [str(python), "-m", "pip", "install", "--disable-pip-version-check"]
    log = _FOLDER / "setup.log"
    state = _saved_state()
    if not state or not output_of(str(python), "-c", "print(1)"):
        state = {}
        system.ensure_venv_module()
        create = [sys.executable, "-m", "venv", "--clear", str(_FOLDER)]
        run_step("Making the environment", create, system.cache_folder() / "venv.log")

    state["backend"] = backend or state.get("backend", "auto")
    wheel = str(engine.wheel(python, engine_requirement(), state["backend"]))
    if state.get("engine") != wheel:
        run_step("Installing the engine", [*pip, "--force-reinstall", "--no-deps", wheel], log)
        state["engine"] = wheel

    inputs = _inputs_digest()
    if state.get("dev" if dev else "app") != inputs:
        target = f"{ROOT}[dev]" if dev else str(ROOT)
        pinned = ["--constraint", str(ROOT / "constraints.txt")]
        run_step("Installing the Python packages", [*pip, *pinned, "--editable", target], log)
        state |= {"app": inputs, "dev": inputs} if dev else {"app": inputs}
    _STATE.write_text(json.dumps(state), encoding="utf-8")


def _saved_state() -> dict[str, str]:
    try:
        state = dict(json.loads(_STATE.read_text(encoding="utf-8")))
    except (OSError, ValueError):
        return {}
    return state


def _inputs_digest() -> str:
    files = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    return hashlib.sha256(bytes(ROOT) + files).hexdigest()
