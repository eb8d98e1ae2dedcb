"""An input's data, which can say where in its file an element stood."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.host import as_numbers
from graphc.ops.core import Value
from graphc.training.data.ragged import RaggedRows, Rows
from graphc.training.data.sparse import SparseRows
from graphc.training.data.uses import index_checks


@dataclass(frozen=True)
class LoadedArray:
    data: Rows
    source: str
    describe: Callable[[int], str]  # an element and its place, from its offset
    is_category: np.ndarray = field(default_factory=lambda: np.array(False))  # for each feature
    files: Sequence[str] = ()  # of the rows, if each has its own

    @staticmethod
    def in_array(data: Any, source: str, lengths: np.ndarray | None = None) -> LoadedArray:
        """Wrap an array, or the joined elements of sequences of these `lengths`."""

        def describe(offset: int) -> str:
            index = [int(each) for each in np.unravel_index(offset, array.shape)]
            element = array[tuple(index)]
            if isinstance(rows, RaggedRows):
                row = int(rows.starts.searchsorted(index[0], "right")) - 1
                index[:1] = row, index[0] - int(rows.starts[row])
            return f"{source}, at {index}: {element}"

        try:
            array = as_numbers(data)
        except Error as error:
            raise Error(f"{source}: {error}") from None
        rows: Rows = array if lengths is None else RaggedRows.of(array, lengths)
        return LoadedArray(rows, source, describe)

    @property
    def elements(self) -> np.ndarray | SparseRows:
        """The data without any padding, which the offsets of `describe` count."""
        return self.data.elements if isinstance(self.data, RaggedRows) else self.data

    def fitted_to(self, input_: Value) -> LoadedArray:
        """Reshape the data for an input, and check each element against its type and its uses."""
        data, wanted = self.elements, input_.shape
        if isinstance(self.data, RaggedRows):
            wanted = (len(data), *wanted[2:])
        if (shape := shape_for(data.shape, wanted)) is None:
            raise Error(f"{self.source}: {declared(input_)}: got shape {self.data.shape}")
        if isinstance(data, np.ndarray):  # sparse rows are floats, which have no range to check
            self._check_range(data, input_)
        data = data.reshape(shape)
        if isinstance(self.data, RaggedRows):
            return replace(self, data=self.data.with_elements(data))
        return replace(self, data=data)

    def first_not_finite(self, rows: np.ndarray) -> str | None:
        """Describe the first NaN or infinity in these rows."""
        rows = self.data.indices_of(rows) if isinstance(self.data, RaggedRows) else rows
        for row, *rest in np.argwhere(~np.isfinite(self.elements[rows])):
            return self.describe(int(np.ravel_multi_index((rows[row], *rest), self.elements.shape)))
        return None

    def _check_range(self, data: np.ndarray, input_: Value) -> None:
        dtype = input_.dtype
        if dtype not in dtypes.FLOATS and not np.can_cast(data.dtype, dtype):
            with np.errstate(invalid="ignore"):
                self.refuse(data.astype(dtype) != data, f"cannot be held in {dtype}")
        if dtype in dtypes.INTEGERS and data.size:
            for check, op in index_checks(input_):
                if data.min() < op.lowest or data.max() >= op.size:
                    problem = f"is out of range for node {check.site.label!r}: {op.valid}"
                    self.refuse((data < op.lowest) | (data >= op.size), problem)

    def refuse(self, is_bad: np.ndarray, problem: str) -> None:
        if is_bad.any():
            raise Error(f"{self.describe(int(is_bad.argmax()))} {problem}")


def declared(input_: Value) -> str:
    return f"input {input_.site.name!r} ({input_.type}, declared at {input_.site.place})"


def shape_for(shape: Sequence[int], wanted: Any) -> tuple[int, ...] | None:
    """Return the shape in which an array can feed an input of the `wanted` one, or None.

    Rows may be flattened or unflattened, and gain or lose axes of size 1. Anything else, such as
    (32, 32, 3) for (3, 32, 32), would scramble them.
    """
    pairs = zip(wanted, shape, strict=False)
    if len(shape) == len(wanted) and all(a == b for a, b in pairs if isinstance(a, int)):
        return tuple(shape)
    if not shape or not wanted or (isinstance(wanted[0], int) and wanted[0] != shape[0]):
        return None
    has, needs = ([size for size in each[1:] if size != 1] for each in (shape, wanted))
    is_flattened = 1 in (len(has), len(needs)) and math.prod(has) == math.prod(needs)
    return (shape[0], *wanted[1:]) if has == needs or is_flattened else None
