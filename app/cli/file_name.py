"""The type of an argument that names a file."""

import os
from pathlib import Path
from typing import Any

import click


class FileName(click.Path):
    """Windows' shells leave `~` to the program."""

    def __init__(self, **checks: Any) -> None:
        super().__init__(path_type=Path, **checks)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)  # noqa: PTH111 - never raises
