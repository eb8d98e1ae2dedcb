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
from graphc.ir.op import Kind
from graphc.ops.core import Value
from graphc.ops.indexing import CheckedIndex
from graphc.ops.passing import Cast, Copy
from graphc.training.data.sparse import Rows, SparseRows


@dataclass(frozen=True)
class LoadedArray:
    data: Rows
    source: str
    describe: Callable[[int], str]  # an element and its place, from its offset
    is_category: np.ndarray = field(default_factory=lambda: np.array(False))  # for each feature
    files: Sequence[str] = ()  # of the rows, if each has its own

    @staticmethod
    def in_array(data: Any, source: str) -> LoadedArray:
        def describe(offset: int) -> str:
            index = [int(each) for each in np.unravel_index(offset, array.shape)]
            return f"{source}, at {index}: {array[tuple(index)]}"

        try:
            array = as_numbers(data)
        except Error as error:
            raise Error(f"{source}: {error}") from None
        return LoadedArray(array, source, describe)

    def fitted_to(self, input_: Value) -> LoadedArray:
        """Reshape the data for an input, and check each element against its type and its uses."""
        if (shape := shape_for(self.data.shape, input_)) is None:
            raise Error(f"{self.source}: {declared(input_)}: got shape {self.data.shape}")
        data, dtype = self.data, input_.dtype
        if isinstance(data, SparseRows):  # of floats, which have no range to check
            return replace(self, data=data.reshape(shape))
        if dtype not in dtypes.FLOATS and not np.can_cast(data.dtype, dtype):
            with np.errstate(invalid="ignore"):
                self.refuse(data.astype(dtype) != data, f"cannot be held in {dtype}")
        if dtype in dtypes.INTEGERS and data.size:
            for check, op in _index_checks(input_):
                if data.min() < op.lowest or data.max() >= op.size:
                    problem = f"is out of range for node {check.site.label!r}: {op.valid}"
                    self.refuse((data < op.lowest) | (data >= op.size), problem)
        return replace(self, data=data.reshape(shape))

    def refuse(self, is_bad: np.ndarray, problem: str) -> None:
        if is_bad.any():
            raise Error(f"{self.describe(int(is_bad.argmax()))} {problem}")


def declared(input_: Value) -> str:
    return f"input {input_.site.name!r} ({input_.type}, declared at {input_.site.place})"


def shape_for(shape: Sequence[int], input_: Value) -> tuple[int, ...] | None:
    """Return the shape in which an array can feed an input, or None if it cannot.

    Rows may be flattened or unflattened, and gain or lose axes of size 1. Anything else, such as
    (32, 32, 3) for (3, 32, 32), would scramble them.
    """
    wanted: Any = input_.shape
    pairs = zip(wanted, shape, strict=False)
    if len(shape) == len(wanted) and all(a == b for a, b in pairs if isinstance(a, int)):
        return tuple(shape)
    if not shape or not wanted or (isinstance(wanted[0], int) and wanted[0] != shape[0]):
        return None
    has, needs = ([size for size in each[1:] if size != 1] for each in (shape, wanted))
    is_flattened = 1 in (len(has), len(needs)) and math.prod(has) == math.prod(needs)
    return (shape[0], *wanted[1:]) if has == needs or is_flattened else None


def _index_checks(input_: Value) -> list[tuple[Value, CheckedIndex]]:
    """Find the nodes that use every element of an input as a class or index of a known range."""
    graph, pending, checks = input_.graph, [input_], []
    while pending:
        for user in (graph.values[node] for node in graph.dag.users(pending.pop().node)):
            op = user.op
            is_view = op.kind is Kind.VIEW and user.size == input_.size and op.name != "full_like"
            is_copy = isinstance(op, Cast | Copy) and np.can_cast(input_.dtype, user.dtype)
            if isinstance(op, CheckedIndex) and isinstance(op.size, int):
                checks.append((user, op))
            elif len(user.operands) == 1 and (is_view or is_copy):
                pending.append(user)
    return checks
