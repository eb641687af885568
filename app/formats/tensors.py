"""A tensor in a trainer's file, whatever the file's format."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_VALUES_PER_CHUNK = 1 << 22


@dataclass(frozen=True)
class StoredTensor:
    """Nothing is read until it is asked for. `dtype` is named as safetensors names it."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[slice], np.ndarray]

    @classmethod
    def computed(cls, shape: tuple[int, ...], make: Callable[[], np.ndarray]) -> "StoredTensor":
        """For a tensor small enough to be worked out whole at each read."""
        return cls(shape, "F32", lambda rows: make()[rows])

    def rows(self, start: int = 0, stop: int | None = None) -> Floats:
        stop = self.shape[0] if stop is None else min(stop, self.shape[0])
        with np.errstate(over="ignore", invalid="ignore"):  # Callers check for non-finite values.
            return np.asarray(self.read(slice(start, stop)), np.float32)

    def transposed(self) -> "StoredTensor":
        return StoredTensor(self.shape[::-1], self.dtype, lambda rows: self.rows().T[rows])

    def chunks(self, multiple: int = 1) -> Iterator[Floats]:
        """Yield all the rows, a multiple of `multiple` at a time."""
        for start, stop in row_ranges(self.shape, multiple):
            yield self.rows(start, stop)


def row_ranges(shape: tuple[int, ...], multiple: int = 1) -> Iterator[tuple[int, int]]:
    width = max(math.prod(shape[1:]), 1)
    step = max(_VALUES_PER_CHUNK // (width * multiple), 1) * multiple
    for start in range(0, shape[0], step):
        yield start, min(start + step, shape[0])
