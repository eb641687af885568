"""`lorikeet model`."""

from typing import Any

import click

from app.chat.templates import BUILT_IN, read_template
from app.cli.console import ProgressDisplay, json_option, open_core, print_json, print_table, say
from app.models.library import Model
from app.wording import size_text


@click.group()
def model() -> None:
    """Add, list and remove base models."""


@model.command()
@click.argument("source")
@click.option("--name", help="What to call it.")
@click.option("--quant", metavar="TYPE", help="f16, q8_0, q4_k_m, q4_0 and so on.")
def add(source: str, name: str | None, quant: str | None) -> None:
    """Add a GGUF or a safetensors checkpoint.

    SOURCE is a file, a folder, a hub id (owner/repo or owner/repo:Q4_K_M) or a hub address.
    A GGUF on disk is used where it is.
    """
    with open_core() as core, ProgressDisplay() as display:
        added = core.models.add(source, display.progress, name, quant)
    facts = added.facts
    say(f"Added {added.name}: {facts.architecture} {facts.quantization}, {size_text(facts.size)}.")


@model.command("list")
@json_option
def list_models(as_json: bool) -> None:
    """List the models."""
    with open_core() as core:
        models = core.models.all()
    if as_json:
        print_json([_description(entry) for entry in models])
    elif models:
        print_table([("NAME", "ARCHITECTURE", "TYPE", "SIZE", "PATH"), *map(_row, models)])
    else:
        say("There are no models yet. Add one with `lorikeet model add SOURCE`.")


def _row(entry: Model) -> tuple[str, ...]:
    facts, missing = entry.facts, "" if entry.path.exists() else " (missing)"
    path = f"{entry.path}{missing}"
    return entry.name, facts.architecture, facts.quantization, size_text(facts.size), path


def _description(entry: Model) -> dict[str, Any]:
    shown = entry.facts.model_dump(
        include={"architecture", "quantization", "parameters", "context_length"}
    )
    identity = {"id": entry.id, "name": entry.name, "path": str(entry.path), "source": entry.source}
    return identity | shown | {"size": entry.facts.size}


@model.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove a model. Its file is deleted only if Lorikeet downloaded or made it."""
    with open_core() as core:
        entry = core.models.named(name)
        core.models.remove(entry)
    say(
        f"Removed {entry.name}." + (f" {entry.path} is still there." if entry.path.exists() else "")
    )


@model.command(epilog=f"The built-in templates are {', '.join(BUILT_IN)}.")
@click.argument("name")
@click.argument("choice", metavar="TEMPLATE")
def template(name: str, choice: str) -> None:
    """Set a model's chat template: a Jinja file, a built-in's name, or "own" for its own."""
    with open_core() as core:
        entry = core.models.named(name)
        source = None if choice == "own" else read_template(choice)
        if source:
            core.speakers.templates.check(source)
        core.models.set_template(entry, source)
    say(f"{entry.name} now uses {choice if source else 'its own template'}.")
