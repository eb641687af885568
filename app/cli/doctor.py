"""`lorikeet doctor`."""

import platform
from dataclasses import asdict
from importlib import metadata
from typing import Any

import click
import psutil

from app import __version__
from app.cli.console import json_option, print_json, print_table, say
from app.cli.self_test import self_test
from app.engine import hardware
from app.engine.client import describe_build
from app.errors import UserError
from app.paths import Paths
from app.settings import SettingsFile, listed
from app.wording import size_text

_PACKAGES = ("llama-cpp-python", "PySide6-Essentials", "huggingface_hub", "numpy", "jinja2")


@click.command()
@json_option
@click.option("--self-test", "testing", is_flag=True, help="Also try the engine and the window.")
def doctor(as_json: bool, testing: bool) -> int:
    """Show versions, CPU features, devices and folders."""
    report = _report()
    if testing:
        report["self_test"] = self_test()
        report["problems"] += [f"{s}: {r}" for s, r in report["self_test"].items() if r != "ok"]
    if as_json:
        print_json(report)
    else:
        print_table(_rows(report))
    for problem in report["problems"]:
        say(f"Error: {problem}")
    return 1 if report["problems"] else 0


def _report() -> dict[str, Any]:
    versions = {"lorikeet": __version__, "python": platform.python_version()}
    report: dict[str, Any] = {
        "versions": versions | {name: _version(name) for name in _PACKAGES},
        "system": platform.platform(),
        "memory": psutil.virtual_memory().total,
        "threads": hardware.default_threads(),
        "cpu_features": [],
        "devices": [],
        "folders": {name: str(path) for name, path in asdict(Paths.default()).items()},
        "notes": [],
        "problems": [],
    }
    try:
        workers = SettingsFile(Paths.default().settings).load().engine.with_environment().rpc
        build = describe_build(listed(workers))
    except UserError as error:
        return report | {"problems": [str(error)]}
    report["versions"]["llama.cpp"] = build.llama_version
    note = hardware.unused_gpu_note(build, hardware.graphics_cards())
    return report | {
        "cpu_features": list(build.cpu_features),
        "devices": [asdict(device) for device in build.devices],
        "notes": [note] if note else [],
    }


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    def device(d: dict[str, Any]) -> tuple[str, str]:
        free = f", {size_text(d['free'])} free of {size_text(d['total'])}"
        return f"device {d['name']}", d["description"] + ("" if d["kind"] == "cpu" else free)

    return [
        *report["versions"].items(),
        ("system", report["system"]),
        ("memory", size_text(report["memory"])),
        ("threads", str(report["threads"])),
        ("CPU features in use", " ".join(report["cpu_features"]) or "none"),
        *map(device, report["devices"]),
        *((f"{name} folder", path) for name, path in report["folders"].items()),
        *((f"self-test: {step}", result) for step, result in report.get("self_test", {}).items()),
        *(("note", note) for note in report["notes"]),
    ]
