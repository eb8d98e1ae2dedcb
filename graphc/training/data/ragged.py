"""Sequences of unequal length, which are padded a batch at a time."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from graphc.ir.dtypes import DType
from graphc.training.data.sparse import SparseRows


@dataclass(frozen=True)
class RaggedRows:
    """A read-only array whose rows are stored end to end, without their padding."""

    elements: np.ndarray | SparseRows
    starts: np.ndarray  # of each row among the elements
    lengths: np.ndarray
    pad_value: float = 0

    @staticmethod
    def of(elements: np.ndarray | SparseRows, lengths: np.ndarray) -> RaggedRows:
        return RaggedRows(elements, np.cumsum(lengths) - lengths, lengths)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return len(self), self.longest(np.arange(len(self))), *self.elements.shape[1:]

    @property
    def dtype(self) -> DType:
        """A type that holds the elements and the padding."""
        own = self.elements.dtype
        return np.result_type(own, np.asarray(self.pad_value).dtype) if self.pad_value else own

    def __len__(self) -> int:
        return len(self.lengths)

    def longest(self, rows: np.ndarray) -> int:
        return int(self.lengths[rows].max(initial=0))

    def with_elements(self, elements: np.ndarray | SparseRows) -> RaggedRows:
        return replace(self, elements=elements)

    def indices_of(self, rows: np.ndarray) -> np.ndarray:
        """Return where the elements of these rows are, row after row."""
        lengths = self.lengths[rows]
        shifts = self.starts[rows] - (np.cumsum(lengths) - lengths)
        return np.repeat(shifts, lengths) + np.arange(lengths.sum())

    def padded(self, rows: np.ndarray, length: int) -> np.ndarray:
        dense = np.full((len(rows), length, *self.shape[2:]), self.pad_value, self.dtype)
        dense[np.arange(length) < self.lengths[rows, None]] = self.elements[self.indices_of(rows)]
        return dense

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.padded(np.arange(len(self)), self.shape[1]), dtype)


Rows: TypeAlias = np.ndarray | SparseRows | RaggedRows
