"""`lorikeet adapter`."""

from typing import Any

import click

from app.adapters.library import Adapter
from app.cli.console import ProgressDisplay, json_option, open_core, print_json, print_table, say
from app.wording import counted, size_text


@click.group()
def adapter() -> None:
    """Add, list and remove LoRA adapters."""


@adapter.command()
@click.argument("source")
@click.option("--model", "model_name", metavar="NAME", help="Fail unless it runs exactly on this.")
@click.option("--name", help="What to call it.")
def add(source: str, model_name: str | None, name: str | None) -> None:
    """Add a PEFT folder or a GGUF adapter.

    SOURCE is a folder, a file, a hub id or a hub address. Adding from the same place again
    updates the adapter.
    """
    with open_core() as core:
        model = core.models.named(model_name) if model_name is not None else None
        with ProgressDisplay() as display:
            added = core.adapters.add(source, display.progress, name, [model] if model else [])
        facts = added.facts
        say(f"Added {added.name}: rank {facts.rank}, {counted(len(facts.shapes), 'module')}.")
        if model and (note := core.adapters.fit(added, model).note):
            say(f"Note: {added.name} {note}")


@adapter.command("list")
@json_option
def list_adapters(as_json: bool) -> None:
    """List the adapters."""
    with open_core() as core:
        adapters = core.adapters.all()
    if as_json:
        print_json([_description(entry) for entry in adapters])
    elif adapters:
        rows = [
            (a.name, str(a.facts.rank), size_text(a.facts.size), a.facts.base) for a in adapters
        ]
        print_table([("NAME", "RANK", "SIZE", "TRAINED ON"), *rows])
    else:
        say("There are no adapters yet. Add one with `lorikeet adapter add SOURCE`.")


def _description(entry: Adapter) -> dict[str, Any]:
    identity = {"id": entry.id, "name": entry.name, "path": str(entry.path), "source": entry.source}
    return identity | entry.facts.model_dump(include={"base", "rank", "size"})


@adapter.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove an adapter. The files that it was added from stay."""
    with open_core() as core:
        entry = core.adapters.named(name)
        core.adapters.remove(entry)
    say(f"Removed {entry.name}.")
