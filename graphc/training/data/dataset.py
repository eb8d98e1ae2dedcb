"""Datasets: arrays named after a graph's inputs, shuffled and cut into batches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import Error
from graphc.ir.dims import Dim
from graphc.ir.dtypes import DType
from graphc.ir.host import as_host_array
from graphc.ir.state import stable_key
from graphc.model.compiling import compile
from graphc.model.graph import Graph
from graphc.model.program import Program
from graphc.ops.indexing import take
from graphc.runtime.array import array
from graphc.runtime.context import Context
from graphc.training.data.sparse import LARGE_BYTES, Rows, SparseRows

_SHARE_OF_DEVICE = 0.25  # for the data; a shuffled copy takes as much again


class Feed(NamedTuple):
    """The inputs of one call: a batch, or a stack of them."""

    rows: int  # of a batch, in all processes together
    is_stacked: bool
    inputs: dict[str, Any]


@dataclass(frozen=True)
class Dataset:
    """A dataset. `columns` have a row for each example; `fixed` arrays go whole into each batch.

    On the host the columns stay as they were read, perhaps mapped from a file, and only the rows
    of a batch take the inputs' types.
    """

    columns: Mapping[str, Any]
    fixed: Mapping[str, Any]
    dtypes: Mapping[str, DType]
    members: np.ndarray  # the rows of the columns that belong to it
    shuffler: Program | None = None  # present if the columns are on a device

    @staticmethod
    def of(arrays: Mapping[str, Rows], graph: Graph) -> Dataset:
        first = {name: graph.inputs[name].shape[:1] for name in arrays}
        named = [size for sizes in first.values() for size in sizes if isinstance(size, Dim)]
        counter = "batch" if "batch" in named else next(iter(named), None)
        dtypes = {name: graph.inputs[name].dtype for name in arrays}
        columns = {name: x for name, x in arrays.items() if first[name] == (counter,)}
        fixed = {x: as_host_array(arrays[x], dtypes[x]) for x in arrays if x not in columns}
        return Dataset(columns, fixed, dtypes, np.arange(count_rows(columns, "the data")))

    @property
    def rows(self) -> int:
        return len(self.members)

    @property
    def row_bytes(self) -> int:
        sizes = ((math.prod(x.shape[1:]), self.dtypes[name]) for name, x in self.columns.items())
        return sum(count * dtype.itemsize for count, dtype in sizes)

    def permutation(self, seed: int, purpose: str) -> np.ndarray:
        """Return a shuffled order of the rows that depends on the seed and the purpose alone."""
        return np.random.default_rng(stable_key(seed, purpose)).permutation(self.rows)

    def part(self, rows: np.ndarray) -> Dataset:
        return replace(self, members=self.members[rows])

    def kept_on(self, context: Context) -> Dataset:
        """Return the dataset moved to `context`, if that has its own memory and the data fits."""
        if any(isinstance(x, SparseRows) and x.nbytes > LARGE_BYTES for x in self.columns.values()):
            return self  # on its way there it would be dense on the host
        free = context.free_bytes()
        nbytes = self.row_bytes * count_rows(self.columns, "the data")
        nbytes += sum(each.nbytes for each in self.fixed.values())
        return self if free is None or nbytes > free * _SHARE_OF_DEVICE else self.moved_to(context)

    def moved_to(self, context: Context) -> Dataset:
        columns, fixed = (
            {name: array(data, on=context, dtype=self.dtypes[name]) for name, data in each.items()}
            for each in (self.columns, self.fixed)
        )
        graph = Graph()
        rows = graph.input("rows", ("chosen",), "int64")
        selected = [
            take(graph.input(str(number), column.shape, column.dtype), rows, 0)
            for number, column in enumerate(columns.values())
        ]
        shuffler = compile(selected, on=context) if selected else None
        return replace(self, columns=columns, fixed=fixed, shuffler=shuffler)

    def feeds(
        self, size: int, most: int = 0, first: int = 0, share: tuple[int, int] = (0, 1)
    ) -> Iterator[Feed]:
        """Yield the batches from the `first` on, with whole ones stacked up to `most` at a time.

        `share` is (rank, world size): each batch is split, and only that rank's part is gathered.
        """

        def feed(rows: np.ndarray) -> Feed:
            own = np.array_split(rows, share[1], axis=-1)[share[0]]
            return Feed(rows.shape[-1], rows.ndim > 1, {**self._gathered(own), **self.fixed})

        stacked = self.rows // size if most and self.columns else 0
        # Stacks of one length share their kernels.
        length = math.ceil(stacked / math.ceil(stacked / most)) if stacked else 1
        while first < stacked:
            end = min(first - first % length + length, stacked)
            yield feed(self.members[first * size : end * size].reshape(-1, size))
            first = end
        for start in range(first * size, self.rows, size):
            yield feed(self.members[start : start + size])

    def _gathered(self, rows: np.ndarray) -> dict[str, Any]:
        if self.shuffler is None:
            return {x: as_host_array(self.columns[x][rows], self.dtypes[x]) for x in self.columns}
        numbered = {str(number): column for number, column in enumerate(self.columns.values())}
        chosen = self.shuffler(numbered, rows=rows.reshape(-1))
        shaped = (each.reshape(*rows.shape, *each.shape[1:]) for each in chosen)
        return dict(zip(self.columns, shaped, strict=True))


def count_rows(columns: Mapping[str, Rows], source: object) -> int:
    """Return the length that all the columns must share. Without columns there is one example."""
    if len(counts := {len(column) for column in columns.values()}) > 1:
        found = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise Error(f"{source}: the numbers of rows differ: {found}")
    return counts.pop() if counts else 1
