"""Changing a few rows of a table, in time that depends on those rows alone.

The ids are sorted, which brings repeated ones together in a fixed order. The first of each run then
stands for its row: it takes the run's sum, and is the only one that writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dims import Size
from graphc.ir.dtypes import DType
from graphc.ir.index import Index, Lookup
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Element, Literal, Scalar
from graphc.ir.sharding import REPLICATED, Partition, Split
from graphc.ir.types import TensorType, with_axis
from graphc.ops.core import Value
from graphc.ops.indexing import Take, take_checked
from graphc.ops.slicing import narrow, pad


@dataclass(frozen=True)
class Sort(Op):
    """A merge of ordered runs of distinct keys into ordered runs of `span`, or with none, into one.

    It works along the last axis. With a `shift`, no key is negative, and the bits below it ascend
    already, so that a stable sort by the others will do.
    """

    name, kind = "sort", Kind.ANCHOR

    run: int = 1
    span: int | None = None
    shift: int | None = None

    def infer(self, keys: TensorType) -> TensorType:
        return keys

    def reference(self, keys: np.ndarray) -> np.ndarray:
        span = self.span or keys.shape[-1]
        runs = (np.sort(keys[..., n : n + span]) for n in range(0, keys.shape[-1], span))
        return np.concatenate(list(runs), -1)

    def simplified(self, type_: TensorType, keys: Value) -> Any:
        return keys if keys.size == 1 else None

    def batch(self, length: Size) -> Op:
        return self


@dataclass(frozen=True)
class SegmentSum(Op):
    """For the first key of each run of one id, the sum of the run's rows. Zero for the others.

    A key is an id above `shift` bits, and a row's position below. A run that crosses the end of a
    `chunk` of keys takes the rest from a third operand, the `ChunkSum`. Another `function` than
    `add` makes it a segment's maximum, minimum or product.
    """

    name, kind = "segment_sum", Kind.ANCHOR

    axis: int
    shift: int
    chunk: int | None = None
    function: str = "add"

    def infer(self, keys: TensorType, rows: TensorType, *_: TensorType) -> TensorType:
        return rows

    def reference(self, keys: np.ndarray, rows: np.ndarray, *_: np.ndarray) -> np.ndarray:
        firsts = np.flatnonzero(np.diff(keys >> self.shift, prepend=-1))
        totals = np.zeros_like(rows)
        totals.swapaxes(0, self.axis)[firsts] = self._sums(keys, rows, firsts)
        return totals

    def simplified(self, type_: TensorType, keys: Value, rows: Value, *_: Value) -> Any:
        return rows if keys.size == 1 else None

    def shard(self, slot: int, split: Split, *_: TensorType) -> Partition | None:
        return Partition((REPLICATED, split), split) if slot and split.axis != self.axis else None

    def rereads(self, slot: int) -> bool:
        return slot == 0

    def _sums(self, keys: np.ndarray, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        ordered = rows.swapaxes(0, self.axis)[keys & (1 << self.shift) - 1]
        is_wide = rows.dtype == dtypes.FLOAT32 and self.function == "add"
        wide = dtypes.FLOAT64 if is_wide else rows.dtype
        return np.asarray(getattr(np, self.function).reduceat(ordered, starts, 0, wide))


def identity_of(function: str, dtype: DType) -> Any:
    """Return what a segment's function changes no number by, not even the sign of a zero."""
    least, greatest = dtypes.extremes(dtype)
    zero = -0.0 if dtype in dtypes.FLOATS else 0
    return {"add": zero, "multiply": 1, "maximum": least, "minimum": greatest}[function]


class ChunkSum(SegmentSum):
    """For each chunk of keys, the sum of its rows that continue a run from the chunk before."""

    name = "chunk_sum"

    def infer(self, keys: TensorType, rows: TensorType, *_: TensorType) -> TensorType:
        assert self.chunk is not None
        return TensorType(
            with_axis(rows.shape, self.axis, -(-keys.count // self.chunk)), rows.dtype
        )

    def reference(self, keys: np.ndarray, rows: np.ndarray, *_: np.ndarray) -> np.ndarray:
        ids, chunks = keys >> self.shift, np.arange(0, keys.size, self.chunk)
        starts = np.union1d(np.flatnonzero(np.diff(ids)) + 1, chunks)
        sums = self._sums(keys, rows, starts)[np.searchsorted(starts, chunks)]
        sums[(chunks == 0) | (ids[chunks] != ids[chunks - 1])] = 0
        return sums.astype(rows.dtype).swapaxes(0, self.axis)


class RowSum(SegmentSum):
    """A `SegmentSum` with a result for each row of the table, as in a CSR matrix product.

    Its last operand has the first key of each row's run, and after those the number of keys.
    """

    name = "row_sum"

    def infer(self, keys: TensorType, rows: TensorType, *rest: TensorType) -> TensorType:
        return TensorType(with_axis(rows.shape, self.axis, rest[-1].count - 1), rows.dtype)

    def reference(self, keys: np.ndarray, rows: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        found = np.flatnonzero(np.diff(bounds := rest[-1]))
        totals = np.zeros(with_axis(rows.shape, self.axis, bounds.size - 1), rows.dtype)
        if found.size:
            totals.swapaxes(0, self.axis)[found] = self._sums(
                keys[: bounds[-1]], rows, bounds[found]
            )
        return totals

    def simplified(self, type_: TensorType, keys: Value, rows: Value, *_: Value) -> None:
        return None

    def rereads(self, slot: int) -> bool:
        return slot in (0, 3 if self.chunk else 2)

    def regenerated(self, operands: Sequence[int]) -> Sequence[int]:
        """Each of the rows is read here or by the `ChunkSum`, and never by both."""
        return operands[1:2]


class GatherRows(Take):
    """The rows that a `ScatterRows` at the same ids replaces. Any others are arbitrary."""

    name = "gather_rows"

    def reference(self, x: np.ndarray, ids: np.ndarray) -> Any:
        return np.take(x, ids, self.axis, mode="clip")

    def shard(self, slot: int, split: Split, x: TensorType, ids: TensorType) -> Partition | None:
        if (slot, split.axis) == (0, self.axis):
            return Partition((split, REPLICATED), REPLICATED, is_shifted=True, is_local=True)
        return super().shard(slot, split, x, ids)

    def shifted(self, start: Value, x: Value, ids: Value) -> Value:
        return x.graph.apply(self, x, ids - start.astype(ids.dtype))

    def index(self, at: Element, given: Scalar) -> Scalar:
        bounds = (Literal(dtypes.INT64, n) for n in (0, at.operands[0].extents[self.axis]))
        return Call(given.dtype, "checked_index", (given, *bounds), takes_type=True)


@dataclass(frozen=True)
class ScatterRows(Op):
    """x with new rows at those of the ordered ids that are live and in range.

    Of equal ids only the first may be live. It writes over x, so lowering leaves it only where x is
    state that it updates.
    """

    name, kind, writes_in_place = "scatter_rows", Kind.ANCHOR, True

    axis: int

    def infer(self, x: TensorType, *ids_live_rows: TensorType) -> TensorType:
        return x

    def reference(self, x: np.ndarray, *ids_live_rows: np.ndarray) -> np.ndarray:
        self.write(result := x.copy(), *ids_live_rows)
        return result

    def on_empty(self, type_: TensorType, x: Value, *_: Value) -> Value:
        return x

    def write(self, x: np.ndarray, ids: np.ndarray, live: np.ndarray, rows: np.ndarray) -> None:
        live = live & (ids >= 0) & (ids < x.shape[self.axis])
        x.swapaxes(0, self.axis)[ids[live]] = rows.swapaxes(0, self.axis)[live]

    def shard(self, slot: int, split: Split, *_: TensorType) -> Partition | None:
        if (slot, split.axis) == (0, self.axis):
            return Partition((split, *[REPLICATED] * 3), split, is_shifted=True)
        is_across = slot in (0, 3) and split.axis != self.axis
        return Partition((split, REPLICATED, REPLICATED, split), split) if is_across else None

    def shifted(self, start: Value, x: Value, ids: Value, live: Value, rows: Value) -> Value:
        return x.graph.apply(self, x, ids - start.astype(ids.dtype), live, rows)


class Search(Op):
    """For each wanted id, the first of the ordered ids that is not below it, or else the last."""

    name, kind, cost = "search", Kind.MAP, 60

    def infer(self, ids: TensorType, wanted: TensorType) -> TensorType:
        return wanted

    def reference(self, ids: np.ndarray, wanted: np.ndarray) -> Any:
        return np.minimum(np.searchsorted(ids, wanted), ids.size - 1).astype(wanted.dtype)

    def lower(self, at: Element) -> Scalar:
        dtype, wanted = at.type.dtype, at.read(1, at.position)
        first: Scalar = Literal(dtype, 0)
        count = left = at.operands[0].count
        while half := left // 2:
            middle = at.read(0, [Index.of(Lookup(first, count - left)) + (half - 1)])
            is_below = Call(dtypes.BOOL, "<", (middle, wanted))
            first = Call(
                dtype, "?", (is_below, Call(dtype, "+", (first, Literal(dtype, half))), first)
            )
            left -= half
        return first


class SortedIds:
    """The rows along an axis that a vector of in-range ids names, in the order of the table."""

    def __init__(self, ids: Value, extent: int, axis: int, last_first: bool = False) -> None:
        self._graph, self._axis = ids.graph, axis
        self._shift = 63 - max(extent - 1, 1).bit_length()
        if isinstance(ids.size, int) and ids.size > 1 << self._shift:
            raise Error(f"{ids.size} indices are too many for an axis of {extent}")
        turns, mask = self._graph.arange(ids.size), (1 << self._shift) - 1
        low = mask * last_first  # flips the positions, and with them their order
        sort = Sort(shift=None if last_first else self._shift)
        keys = self._graph.apply(sort, ids.astype(dtypes.INT64) << self._shift | turns ^ low)
        self._keys, self._positions = keys, (keys ^ low) & mask
        self._ids = (keys >> self._shift).astype(ids.dtype)
        before = narrow(pad(keys, (1, 0), constant_values=-1), 0, 0, ids.size)
        self._is_first = (before ^ keys) >> self._shift != 0

    def sums(self, rows: Value, function: str = "add") -> Value:
        """Sum `rows`, which has one for each of the original ids, over each run of one id."""
        return self._graph.apply(
            SegmentSum(self._axis, self._shift, None, function), self._keys, rows
        )

    def ordered(self, rows: Value) -> Value:
        return take_checked(rows, self._positions, self._axis)

    def of(self, table: Value) -> Value:
        return self._graph.apply(GatherRows(self._axis), table, self._ids)

    def put(self, table: Value, new: Value) -> Value:
        operands = table, self._ids, self._is_first, new.astype(table.dtype)
        return self._graph.apply(ScatterRows(self._axis), *operands)
