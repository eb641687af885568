"""Build tools and the shipped Python, both from conda-forge."""

import json
import shutil
import sys
import tomllib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from installer.bundle.steps import cached, remove, run
from installer.bundle.targets import OLDEST_MACOS, Target, cache
from installer.source.console import SetupError

PINS: dict[str, Any] = tomllib.loads(Path(__file__).with_name("pins.toml").read_text("utf-8"))


def _create(title: str, *arguments: str | Path) -> None:
    if not (program := shutil.which("micromamba")):
        raise SetupError("Building an installer needs micromamba. Install it, and try again.")
    channel = ["--override-channels", "--channel", "conda-forge"]
    systems = {"CONDA_OVERRIDE_OSX": OLDEST_MACOS, "CONDA_OVERRIDE_WIN": "10"}
    cross = systems if "--platform" in arguments else {}
    env = {"MAMBA_ROOT_PREFIX": str(cache() / "conda")} | cross
    run(title, program, "create", "--yes", *channel, *arguments, env=env)


def environment(name: str, specs: Sequence[str]) -> Path:
    folder = name.lower().replace(" ", "-")
    return cached(folder, specs, lambda to: _create(f"Fetching the {name}", "--prefix", to, *specs))


def tools() -> Path:
    return environment("tools", PINS["tools"]["all"] + PINS["tools"].get(sys.platform, []))


def tool(name: str) -> Path:
    return tools() / "bin" / name


def runtime(target: Target) -> list[Path]:
    return unpacked(target.conda, PINS["runtime"].get(target.conda) or PINS["runtime"]["osx"])


def unpacked(platform: str, specs: Sequence[str]) -> list[Path]:
    """Return each package as its makers packed it. Installing would write our paths into it."""

    def fetch(spec: str, folder: Path) -> None:
        options = ["--platform", platform, "--no-deps", "--download-only"]
        _create(f"Fetching {spec} for {platform}", "--prefix", folder, *options, spec)
        for index in (cache() / "conda" / "pkgs").rglob("info/index.json"):
            about = json.loads(index.read_bytes())
            name = f"{about['name']}={about['version']}"
            if about["subdir"] == platform and spec in (name, f"{name}={about['build']}"):
                remove([folder])
                shutil.copytree(index.parents[1], folder, symlinks=True)

    return [cached(s.partition("=")[0], (platform, s), partial(fetch, s)) for s in specs]
