"""Arrays named after a graph's inputs, dealt out in batches."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir.dims import Dim
from graphc.ir.host import as_host_array
from graphc.ir.state import stable_key
from graphc.model.graph import Graph
from graphc.model.program import Program, compile
from graphc.ops.indexing import take
from graphc.runtime.array import Array, array
from graphc.runtime.context import Context
from graphc.training.files import read_arrays

Batch = dict[str, Array | np.ndarray]
_SHARE_OF_DEVICE = 0.25  # for the data; a shuffled copy takes as much again


@dataclass(frozen=True)
class Dataset:
    """`columns` have a row for each example. The `fixed` arrays go whole into every batch."""

    columns: Mapping[str, Any]
    fixed: Mapping[str, Any]
    rows: int
    shuffler: Program | None = None  # present if the columns are on a device

    @staticmethod
    def of(data: Any, graph: Graph, names: Sequence[str]) -> Dataset:
        """The inputs called `names`, from a file or a mapping, in their declared types."""
        is_file = isinstance(data, str | os.PathLike)
        if not is_file and not isinstance(data, Mapping):
            raise Error(f"data must be a file or a mapping of arrays, not {type(data).__name__}")
        source, arrays = (data, read_arrays(data, names)) if is_file else ("the data", data)
        checked = {name: _checked(arrays, name, graph, source) for name in names}
        first = {name: graph.inputs[name].shape[:1] for name in names}
        named = [size for sizes in first.values() for size in sizes if isinstance(size, Dim)]
        counter = "batch" if "batch" in named else next(iter(named), None)
        columns = {name: checked.pop(name) for name in names if first[name] == (counter,)}
        return Dataset(columns, checked, count_rows(columns, source))

    @property
    def nbytes(self) -> int:
        """Of the columns."""
        return sum(each.size * each.dtype.itemsize for each in self.columns.values())

    def permutation(self, seed: int, purpose: str) -> np.ndarray:
        """An order of the rows that depends on the seed and the purpose alone."""
        return np.random.default_rng(stable_key(seed, purpose)).permutation(self.rows)

    def select(self, rows: np.ndarray) -> Dataset:
        if self.shuffler is None:
            columns = {name: column[rows] for name, column in self.columns.items()}
        else:
            numbered = {str(number): column for number, column in enumerate(self.columns.values())}
            chosen = self.shuffler(numbered, rows=rows.reshape(-1))
            shaped = (each.reshape(*rows.shape, *each.shape[1:]) for each in chosen)
            columns = dict(zip(self.columns, shaped, strict=True))
        return replace(self, columns=columns, rows=len(rows))

    def kept_on(self, context: Context) -> Dataset:
        """On the device, if it has memory of its own and the data fits."""
        free = context.free_bytes()
        nbytes = self.nbytes + sum(each.nbytes for each in self.fixed.values())
        return self if free is None or nbytes > free * _SHARE_OF_DEVICE else self.moved_to(context)

    def moved_to(self, context: Context) -> Dataset:
        columns, fixed = (
            {name: array(data, on=context) for name, data in arrays.items()}
            for arrays in (self.columns, self.fixed)
        )
        graph = Graph()
        rows = graph.input("rows", ("chosen",), "int64")
        selected = [
            take(graph.input(str(number), column.shape, column.dtype), rows, 0)
            for number, column in enumerate(columns.values())
        ]
        return Dataset(
            columns, fixed, self.rows, compile(selected, on=context) if selected else None
        )

    def batches(self, size: int) -> Iterator[tuple[int, Batch]]:
        """Each batch, with its number of rows. The last takes what is left."""
        for start in range(0, self.rows, size):
            batch = {name: column[start : start + size] for name, column in self.columns.items()}
            yield min(size, self.rows - start), {**batch, **self.fixed}

    def runs(self, size: int, most: int, order: np.ndarray) -> Iterator[tuple[int, bool, Batch]]:
        """Up to `most` whole batches at a time, stacked; and then the rows that are left.

        With each come the rows of one batch, and whether there is a stack.
        """
        steps = self.rows // size * bool(self.columns)
        # Stacks of one length share their kernels.
        length = math.ceil(steps / math.ceil(steps / most)) if steps else 1
        for first in range(0, steps, length):
            rows = order[first * size : min(first + length, steps) * size].reshape(-1, size)
            yield size, True, {**self.select(rows).columns, **self.fixed}
        if len(rest := order[steps * size :]):
            yield len(rest), False, {**self.select(rest).columns, **self.fixed}


def count_rows(columns: Mapping[str, np.ndarray], source: object) -> int:
    """The length that all the columns must share. Without columns there is one example."""
    if len(counts := {len(column) for column in columns.values()}) > 1:
        found = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise Error(f"{source}: the numbers of rows differ: {found}")
    return counts.pop() if counts else 1


def _checked(arrays: Mapping[str, Any], name: str, graph: Graph, source: object) -> np.ndarray:
    declared = graph.inputs[name]
    try:
        if name not in arrays:
            raise Error("it is missing")
        data = as_host_array(arrays[name], declared.dtype)
        sizes = zip(declared.shape, data.shape, strict=False)
        if data.ndim != declared.ndim or any(isinstance(a, int) and a != b for a, b in sizes):
            raise Error(f"got shape {data.shape}")
    except Error as error:
        place = declared.site.place
        raise Error(
            f"{source}: input {name!r} ({declared.type}, declared at {place}): {error}"
        ) from None
    return data
