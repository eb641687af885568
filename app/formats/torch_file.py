"""Reading the tensors in a file from `torch.save`, without torch and without running its code.

Such a file is a zip that holds one pickle and the raw bytes of each storage. The pickle is given
stand-ins for the few names that describe tensors, and any other name is refused.
"""

import io
import math
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from app.errors import UserError
from app.files import check_not_placeholder
from app.formats.gguf_file import check_not_old_format
from app.formats.tensors import STORAGE, StoredTensor, widened

_STORAGES = {
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
}
_MAX_PICKLE_BYTES = 64 << 20
_LOCAL_HEADER, _ENCRYPTED = (
    struct.Struct("<26xHH"),
    1,
)  # It ends with the lengths of two more fields.
_DAMAGE = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error, NotImplementedError, EOFError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError),
    struct.error,
)


class _Storage(NamedTuple):
    dtype: str
    key: str


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, file_name: str) -> None:
        super().__init__(io.BytesIO(data))
        self._file_name = file_name

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _View(
                storage, int(offset), tuple(map(int, shape)), tuple(map(int, strides))
            )
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        raise UserError(
            f"{self._file_name} asks to run {module}.{name}, which is not a floating-point tensor, "
            "so it was not opened. Export the adapter as safetensors."
        )

    def persistent_load(self, identifier: Any) -> _Storage:
        _, dtype, key, *_ = identifier
        return _Storage(dtype, str(key))


def read_torch(path: Path) -> dict[str, StoredTensor]:
    check_not_placeholder(path)
    check_not_old_format(path)
    try:
        with zipfile.ZipFile(path) as archive:
            (index,) = (i for i in archive.infolist() if i.filename.endswith("/data.pkl"))
            if index.file_size > _MAX_PICKLE_BYTES:
                raise ValueError
            views = _TensorUnpickler(archive.read(index), path.name).load()
            if archive.testzip():
                raise zipfile.BadZipFile
            folder = index.filename.removesuffix("data.pkl") + "data/"
            return {
                str(name): _tensor(path, archive.getinfo(folder + view.storage.key), view)
                for name, view in views.items()
            }
    except _DAMAGE as error:
        raise _damaged(path) from error


def _damaged(path: Path) -> UserError:
    return UserError(
        f"{path.name} is truncated, damaged or not a PyTorch file of tensors. "
        "Download it again, or export the adapter as safetensors."
    )


def _storage_bytes(path: Path, member: zipfile.ZipInfo) -> bytes | np.ndarray:
    """torch stores its data uncompressed, so a large table's rows are read without the rest."""
    if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & _ENCRYPTED:
        with zipfile.ZipFile(path) as archive:
            return archive.read(member.filename)
    with path.open("rb") as file:
        file.seek(member.header_offset)
        lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        start = file.tell() + sum(lengths)
    return np.memmap(path, np.uint8, "r", start, member.file_size)


def _tensor(path: Path, member: zipfile.ZipInfo, view: _View) -> StoredTensor:
    dtype = np.dtype(STORAGE[view.storage.dtype])
    if min(view.offset, *view.shape, *view.strides, 0) < 0:
        raise ValueError
    if math.prod(view.shape) * dtype.itemsize > member.file_size:
        raise ValueError

    def read(rows: slice) -> np.ndarray:
        strides = [step * dtype.itemsize for step in view.strides]
        try:
            data = _storage_bytes(path, member)
            # Unlike as_strided, the constructor checks that the view stays inside the storage.
            whole = np.ndarray(view.shape, dtype, data, view.offset * dtype.itemsize, strides)
            return widened(np.array(whole[rows]))
        except _DAMAGE as error:
            raise _damaged(path) from error

    return StoredTensor(view.shape, view.storage.dtype, read)
