"""`lorikeet voice`, `lorikeet export` and `lorikeet cache`."""

from pathlib import Path
from typing import Any

import click

from app.chat.core import Core
from app.chat.export import export_voice
from app.chat.records import adapter_label
from app.chat.voices import SavedVoice
from app.cli import options
from app.cli.console import ProgressDisplay, json_option, open_core, print_json, print_table, say
from app.engine import state_files
from app.files import remove_files, size_or_zero
from app.progress import Progress
from app.settings import Sampling
from app.wording import counted, size_text


@click.group()
def voice() -> None:
    """Save a model, its adapters, a system prompt and sampling settings under one name."""


@voice.command()
@click.argument("name")
@options.voice_options
@options.sampling_options
def save(name: str, **flags: Any) -> None:
    """Save a voice, in place of any other with that name."""
    with open_core() as core:
        choice = options.voice_choice(core, flags)
        cast = core.speakers.cast(choice, Progress())
        core.preparer.host(cast.stack, cast.model, Progress())
        if any(flags[key] not in (None, ()) for key in Sampling.model_fields):
            choice = choice.changed(sampling=options.sampling(core, flags, choice))
        say(f"Saved {core.voices.save(name, choice).name}.")


@voice.command("list")
@json_option
def list_voices(as_json: bool) -> None:
    """List the saved voices."""
    with open_core() as core:
        voices = [_description(core, saved) for saved in core.voices.all()]
    if as_json:
        print_json(voices)
    elif voices:
        rows = [(v["name"], v["model"] or "(removed)", _stack(v["adapters"])) for v in voices]
        print_table([("NAME", "MODEL", "ADAPTERS"), *rows])
    else:
        say("There are no saved voices yet. Save one with `lorikeet voice save NAME`.")


def _stack(adapters: list[dict[str, Any]]) -> str:
    return " + ".join(adapter_label(a["name"] or "(removed)", a["strength"]) for a in adapters)


def _description(core: Core, saved: SavedVoice) -> dict[str, Any]:
    model = core.models.get(saved.choice.model_id)
    stack = [(core.adapters.get(chosen.id), chosen.strength) for chosen in saved.choice.adapters]
    return {
        "name": saved.name,
        "model": model and model.name,
        "adapters": [{"name": entry and entry.name, "strength": s} for entry, s in stack],
        **saved.choice.model_dump(include={"system", "sampling"}),
    }


@voice.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove a saved voice. Its model and adapters stay."""
    with open_core() as core:
        core.voices.remove(saved := core.voices.named(name))
    say(f"Removed {saved.name}.")


@click.command()
@click.argument("target", metavar="FILE.gguf", type=click.Path(path_type=Path))
@options.voice_options
@click.option("--merged", is_flag=True, help="Write a whole model, for apps that take no adapters.")
def export(target: Path, merged: bool, **flags: Any) -> None:
    """Write a voice as one GGUF adapter for llama.cpp, or as a merged model."""
    with open_core() as core, ProgressDisplay() as display:
        choice = options.voice_choice(core, flags)
        notes = export_voice(core, choice, target, display.progress, merged=merged)
    say(f"Wrote {target}: {size_text(target.stat().st_size)}.")
    for note in notes:
        say(f"Note: {note}")


@click.command()
@click.option("--clear", is_flag=True, help="Delete them. Each is made again when it is needed.")
@click.option(
    "--forget-gpu", is_flag=True, help="Forget what went wrong on a GPU, and check again."
)
def cache(clear: bool, forget_gpu: bool) -> None:
    """Show the disk space that derived copies of models and KV states take."""
    with open_core() as core:
        if forget_gpu:
            core.engine.forget_faults()
        if clear:
            remove_files(core.preparer.derived_copies())
            state_files.clear(core.paths.states)
        for kind, files, folder in (
            ("derived model", core.preparer.derived_copies(), core.paths.derived_models),
            ("KV state", state_files.stored(core.paths.states), core.paths.states),
        ):
            size = size_text(sum(map(size_or_zero, files)))
            print(f"{counted(len(files), kind)}, {size}, in {folder}")
