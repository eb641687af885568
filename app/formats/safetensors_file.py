"""Reading safetensors files."""

from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401 - teaches numpy the bfloat16 type that safetensors asks it for
import numpy as np
from safetensors import SafetensorError, safe_open

from app.errors import UserError
from app.files import check_not_placeholder
from app.formats.tensors import StoredTensor


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    check_not_placeholder(path)
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: StoredTensor(tuple(s.get_shape()), s.get_dtype(), partial(_read, path, name))
                for name, s in slices.items()
            }
    except SafetensorError as error:
        with path.open("rb") as raw:
            began_well = raw.read(9)[8:] == b"{"
        fault = "is truncated or damaged" if began_well else "is not a safetensors file"
        raise UserError(f"{path.name} {fault}. Download or export it again.") from error


def _read(path: Path, name: str, rows: slice) -> np.ndarray:
    # Opened for each read: pages of a file that stays mapped would count as our memory.
    with safe_open(path, "numpy") as file:
        return np.asarray(file.get_slice(name)[rows])
