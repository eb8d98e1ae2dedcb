"""Gathering the rows of a dataset that is kept on a device."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphc.model.compiling import compile
from graphc.model.graph import Graph
from graphc.ops.indexing import take
from graphc.runtime.array import Array
from graphc.runtime.context import Context


class Shuffler:
    """Takes the same rows of every column. One plan serves all calls up to the largest so far."""

    def __init__(self, columns: Mapping[str, Array], context: Context) -> None:
        self._names, self._most = list(columns), 0
        self._columns = {str(number): x for number, x in enumerate(columns.values())}
        graph = Graph()
        rows = graph.input("rows", ("chosen",), "int64")
        inputs = (graph.input(name, x.shape, x.dtype) for name, x in self._columns.items())
        self._program = compile([take(each, rows, 0) for each in inputs], on=context)

    def gathered(self, rows: np.ndarray, most: int) -> dict[str, Array]:
        """Return these rows, in their shape. The caller will ask for `most` at a time."""
        if most > self._most:
            self._most = most
            self._program.cover({"chosen": most})
        chosen = self._program(self._columns, rows=rows.reshape(-1))
        shaped = (each.reshape(*rows.shape, *each.shape[1:]) for each in chosen)
        return dict(zip(self._names, shaped, strict=True))
