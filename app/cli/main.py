"""The entry point: the list of commands, and the one place where their failures are reported."""

import io
import logging
import os
import sys

import click

from app import __version__
from app.cli import adapter, ask, doctor, evaluate, model, voice
from app.cli.console import say
from app.errors import Cancelled, explain
from app.logs import log_file, start_logging
from app.paths import Paths


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="lorikeet")
@click.pass_context
def lorikeet(context: click.Context) -> None:
    """Chat with local language models, and hot-swap their LoRA adapters.

    With no command, opens the window.
    """
    start_logging(Paths.default())
    if context.invoked_subcommand is None:
        from app.ui.launch import open_window  # Qt is for the window alone.

        open_window(Paths.default())


for _command in (
    *(model.model, adapter.adapter, voice.voice, ask.ask, evaluate.evaluate),
    *(voice.export, voice.cache, doctor.doctor),
):
    lorikeet.add_command(_command)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # On Windows a pipe gets a legacy code page, which cannot hold most of what models say.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.exit(_run())


def _run() -> int:
    try:
        return int(lorikeet.main(prog_name="lorikeet", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, Cancelled, KeyboardInterrupt):
        say("Stopped.")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Nobody is reading.
        return 1
    except Exception as error:
        if (message := explain(error)) is None:
            logging.getLogger(__name__).exception("Unexpected error")
            message = (
                f"Lorikeet met an error of its own ({error!r}). "
                f"Please report it, with {log_file(Paths.default())}."
            )
        say(f"Error: {message}")
        return 1
