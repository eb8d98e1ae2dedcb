"""Rows with one-hot columns, which take memory for their columns and not for every category."""

from __future__ import annotations

import math
import mmap
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphc.errors import Error, byte_count
from graphc.ir.dtypes import DType

LARGE_BYTES = 256 << 20  # of dense rows


@dataclass(frozen=True)
class SparseRows:
    """A read-only array with one-hot columns, stored sparsely. Indexing gives dense rows."""

    values: np.ndarray  # of each row, one for each column
    indices: np.ndarray  # where they stand in the flattened row
    background: np.ndarray  # the flattened row without them, in the dense type
    shape: tuple[int, ...]
    widest: str  # the column with most categories, for messages

    @staticmethod
    def one_hot(cells: np.ndarray, spans: np.ndarray, dtype: DType, widest: str) -> SparseRows:
        """Encode `cells`. A column that `spans` several features holds the hot one's index."""
        is_hot, width = spans > 1, int(spans.sum())
        indices = np.where(is_hot, cells, 0).astype(np.int32)
        indices += np.cumsum(spans) - spans
        values = np.where(is_hot, 1, cells)
        return SparseRows(values, indices, np.zeros(width, dtype), (len(cells), width), widest)

    @property
    def dtype(self) -> DType:
        return self.background.dtype

    @property
    def nbytes(self) -> int:
        """The size that the array would have if it were dense."""
        return len(self) * self.background.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, shape: tuple[int, ...]) -> SparseRows:
        return replace(self, shape=shape)

    def standardized(self, mean: np.ndarray, deviation: np.ndarray) -> SparseRows:
        values = (self.values - mean[self.indices]) / deviation[self.indices]
        background = ((self.background.astype(float) - mean) / deviation).astype(self.dtype)
        return replace(self, values=values, background=background)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        dense = self._dense(rows.reshape(-1))
        return dense.reshape(*rows.shape, *self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        dense = self[np.arange(len(self))]
        if self.nbytes > LARGE_BYTES:
            warnings.warn(self._too_large(len(self)), stacklevel=1)
        return np.asarray(dense, dtype)

    def _dense(self, rows: np.ndarray) -> np.ndarray:
        try:
            dense = _zeros((len(rows), self.background.size), self.dtype)
        except (MemoryError, OSError):
            raise Error(f"there is not enough memory: {self._too_large(len(rows))}") from None
        (filled,) = np.nonzero(self.background)
        dense[:, filled] = self.background[filled]
        np.put_along_axis(dense, self.indices[rows], self.values[rows], axis=1)
        return dense

    def _too_large(self, rows: int) -> str:
        return (
            f"{self.widest}, so {rows} one-hot rows take"
            f" {byte_count(rows * self.background.nbytes)}. Take fewer at a time with --batch,"
            " or give the column to an integer input and an embedding"
        )


def _zeros(shape: tuple[int, int], dtype: DType) -> np.ndarray:
    """Allocate zeros of which only written pages take memory. NumPy would ask for huge pages."""
    if (nbytes := math.prod(shape) * dtype.itemsize) <= LARGE_BYTES:
        return np.zeros(shape, dtype)
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
