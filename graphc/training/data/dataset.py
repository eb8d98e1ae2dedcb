"""Datasets: arrays named after a graph's inputs, shuffled and cut into batches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import Error
from graphc.ir.dims import Dim
from graphc.ir.host import as_host_array
from graphc.ir.state import stable_key
from graphc.model.graph import Graph
from graphc.ops.core import Value
from graphc.runtime.array import array
from graphc.runtime.context import Context
from graphc.training.data.ragged import RaggedRows, Rows
from graphc.training.data.shuffler import Shuffler
from graphc.training.data.sparse import LARGE_BYTES, SparseRows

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
    inputs: Mapping[str, Value]
    members: np.ndarray  # the rows of the columns that belong to it
    shuffler: Shuffler | None = None  # present if the columns are on a device

    @staticmethod
    def of(arrays: Mapping[str, Rows], graph: Graph) -> Dataset:
        first = {name: graph.inputs[name].shape[:1] for name in arrays}
        named = [size for sizes in first.values() for size in sizes if isinstance(size, Dim)]
        counter = "batch" if "batch" in named else next(iter(named), None)
        inputs = {name: graph.inputs[name] for name in arrays}
        columns = {name: x for name, x in arrays.items() if first[name] == (counter,)}
        fixed = {x: as_host_array(arrays[x], inputs[x].dtype) for x in arrays if x not in columns}
        return Dataset(columns, fixed, inputs, np.arange(count_rows(columns, "the data")))

    @property
    def rows(self) -> int:
        return len(self.members)

    @property
    def row_bytes(self) -> int:
        columns = self.columns.items()
        return sum(math.prod(x.shape[1:]) * self.inputs[n].dtype.itemsize for n, x in columns)

    @property
    def is_ragged(self) -> bool:
        return any(isinstance(each, RaggedRows) for each in self.columns.values())

    def varying_sizes(self, batch: int) -> dict[str, int]:
        """Return the named sizes that differ from batch to batch, each at its largest."""
        largest = {}
        for name, column in self.columns.items():
            sizes = self.inputs[name].shape
            if self.rows > batch and self.rows % batch:
                largest[str(sizes[0])] = batch
            if isinstance(column, RaggedRows):
                largest[str(sizes[1])] = column.longest(self.members)
        return largest

    def permutation(self, seed: int, purpose: str) -> np.ndarray:
        """Return a shuffled order of the rows that depends on the seed and the purpose alone."""
        return np.random.default_rng(stable_key(seed, purpose)).permutation(self.rows)

    def part(self, rows: np.ndarray) -> Dataset:
        return replace(self, members=self.members[rows])

    def kept_on(self, context: Context) -> Dataset:
        """Return the dataset moved to `context`, if that has its own memory and the data fits."""
        if any(isinstance(x, SparseRows) and x.nbytes > LARGE_BYTES for x in self.columns.values()):
            return self  # on its way there it would be dense on the host
        if self.is_ragged:
            return self
        free = context.free_bytes()
        nbytes = self.row_bytes * count_rows(self.columns, "the data")
        nbytes += sum(each.nbytes for each in self.fixed.values())
        return self if free is None or nbytes > free * _SHARE_OF_DEVICE else self.moved_to(context)

    def moved_to(self, context: Context) -> Dataset:
        columns, fixed = (
            {x: array(data, on=context, dtype=self.inputs[x].dtype) for x, data in each.items()}
            for each in (self.columns, self.fixed)
        )
        shuffler = Shuffler(columns, context) if columns else None
        return replace(self, columns=columns, fixed=fixed, shuffler=shuffler)

    def stack_length(self, size: int, most: int) -> int:
        """Return how many batches go in a call, so that the calls are alike. 0 is no stacking."""
        if not (most and self.columns and not self.is_ragged and self.rows >= size):
            return 0
        whole = self.rows // size
        return math.ceil(whole / math.ceil(whole / most))

    def feeds(
        self, size: int, most: int = 0, first: int = 0, share: tuple[int, int] = (0, 1)
    ) -> Iterator[Feed]:
        """Yield the batches from the `first` on, stacked up to `most` at a time if they can be.

        `share` is (rank, world size): each batch is split, and only that rank's part is gathered.
        """
        length = self.stack_length(size, most)

        def feed(rows: np.ndarray) -> Feed:
            own = np.array_split(rows, share[1], axis=-1)[share[0]]
            gathered: Mapping[str, Any]
            if self.shuffler:
                gathered = self.shuffler.gathered(own, min(max(length, 1) * size, self.rows))
            else:
                gathered = {name: self._gathered(name, own, rows) for name in self.columns}
            return Feed(rows.shape[-1], rows.ndim > 1, {**gathered, **self.fixed})

        stacked = self.rows // size if length else 0
        while first < stacked:
            end = min(first - first % length + length, stacked)
            yield feed(self.members[first * size : end * size].reshape(-1, size))
            first = end
        for start in range(first * size, self.rows, size):
            rows = self.members[start : start + size]
            yield feed(rows[None] if length else rows)  # a stack of one needs no other plan

    def _gathered(self, name: str, own: np.ndarray, batch: np.ndarray) -> np.ndarray:
        x = self.columns[name]
        rows = x.padded(own, x.longest(batch)) if isinstance(x, RaggedRows) else x[own]
        return as_host_array(rows, self.inputs[name].dtype)


def count_rows(columns: Mapping[str, Rows], source: object) -> int:
    """Return the length that all the columns must share. Without columns there is one example."""
    if len(counts := {len(column) for column in columns.values()}) > 1:
        found = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise Error(f"{source}: the numbers of rows differ: {found}")
    return counts.pop() if counts else 1
