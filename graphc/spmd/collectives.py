"""Building collectives in one rank's graph. They only move bytes: the sums are ordinary nodes."""

from __future__ import annotations

import functools
import itertools
import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from graphc.ir import dtypes
from graphc.ir.sharding import Sharding, Split
from graphc.ir.types import Shape, TensorType, with_axis
from graphc.ops import elementwise
from graphc.ops.core import Builder, Value
from graphc.ops.indexing import take_checked
from graphc.ops.movement import moveaxis, permute_dims, reshape
from graphc.ops.passing import where
from graphc.ops.reduce import AllTrue, AnyTrue, Max, Min, Prod, Sum
from graphc.ops.slicing import concat, narrow, pad, unstack
from graphc.ops.spmd import Collective, DynamicSlice, RankNumber
from graphc.ops.tuples import element
from graphc.routes import ALL_GATHER, ALL_TO_ALL, RESPLIT, Route

_ALIGNMENT = 8  # elements: an all-reduce's chunks start where vector loads can
_SMALL_BYTES = 256 << 10  # of all ranks together. Then one exchange is faster than two smaller ones
_MOST_IN_A_ROW = 8  # terms that are added one after the other, alike on every device
_REDUCTIONS = {kind.combine: kind for kind in (Sum, Prod, Max, Min, AnyTrue, AllTrue)}


class IssuePolicy(Enum):
    """When a collective is issued."""

    ON_DEMAND = auto()  # just before its first reader
    PREFETCHED = auto()  # one bucket ahead of that
    EARLY = auto()  # as soon as its operand is ready
    BUCKETED = auto()  # likewise, with those of its neighbours
    TRAILING = auto()  # the second half of an all-reduce: just before the next one's first


class Request(NamedTuple):
    """A collective of one array. All but its `node` is the same on every rank."""

    node: int
    policy: IssuePolicy
    ready: int  # the time of its operand: a position in the whole computation
    needed: int
    nbytes: int  # of the whole array


class RankBuilder:
    """The graph of one of `count` ranks. It depends on `rank` only through the sizes of shards."""

    def __init__(self, count: int, rank: int) -> None:
        self.graph, self.count, self._rank = Builder(), count, rank
        self.time = 0
        self.requests: list[Request] = []
        self.splits: set[tuple[int, ...]] = set()  # the sizes from which it has taken its own

    def own_size(self, split: Split) -> int:
        self.splits.add(split.sizes)
        return split.sizes[self._rank]

    def local(self, type_: TensorType, sharding: Sharding) -> TensorType:
        if not isinstance(sharding, Split):
            return type_
        shape = with_axis(type_.shape, sharding.axis, self.own_size(sharding))
        return TensorType(shape, type_.dtype)

    def number(self) -> Value:
        return self.graph.apply(RankNumber())

    def start(self, split: Split, multiple: int = 1) -> Value:
        """Return where the rank's shard begins, in multiples."""
        dtype = dtypes.INT32 if sum(split.sizes) < 2**31 else dtypes.INT64
        if len(set(split.sizes[:-1])) == 1:
            return self.number().astype(dtype) * (split.sizes[0] // multiple)
        starts = np.cumsum((0, *split.sizes[:-1])) // multiple
        return take_checked(self.graph.constant(starts, dtype), self.number(), 0)

    def own_slice(self, x: Value, split: Split) -> Value:
        multiple = math.gcd(*split.sizes[:-1]) or 1
        op = DynamicSlice(split.axis, self.own_size(split), multiple)
        return self.graph.apply(op, x, self.start(split, multiple))

    def all_gather(
        self, x: Value, split: Split, label: str, policy: IssuePolicy, ready: int
    ) -> Value:
        rows = moveaxis(x, split.axis, 0)
        route = Route(ALL_GATHER, _row_bytes(rows, 1), split.sizes)
        shape = sum(split.sizes), *rows.shape[1:]
        return moveaxis(self._moved(rows, route, shape, label, policy, ready), 0, split.axis)

    def reduce_scatter(
        self, x: Value, into: Split, combine: str, label: str, policy: IssuePolicy, ready: int
    ) -> Value:
        """Reduce the ranks' arrays. Each element is reduced on one rank, in a fixed order."""
        rows = moveaxis(x, into.axis, 0)
        route = Route(ALL_TO_ALL, _row_bytes(rows, 1), (1,) * self.count, into.sizes)
        shape = self.count, self.own_size(into), *rows.shape[1:]
        terms = self._moved(rows, route, shape, label, policy, ready)
        return moveaxis(_reduced(terms, combine), 0, into.axis)

    def all_reduce(self, flat: Value, combine: str, label: str, ready: int) -> Value:
        """Reduce the ranks' vectors, to the same bits on all."""
        if self.count <= _MOST_IN_A_ROW and flat.type.nbytes * self.count <= _SMALL_BYTES:
            each = Split(0, (1,) * self.count)
            return _reduced(
                self.all_gather(flat[None], each, label, IssuePolicy.EARLY, ready), combine
            )
        count = flat.type.count
        chunks = Split(0, (-(-count // (self.count * _ALIGNMENT)) * _ALIGNMENT,) * self.count)
        padded = pad(flat, (0, sum(chunks.sizes) - count))
        own = self.reduce_scatter(padded, chunks, combine, label, IssuePolicy.EARLY, ready)
        return narrow(self.all_gather(own, chunks, label, IssuePolicy.TRAILING, ready), 0, 0, count)

    def resplit(self, x: Value, old: Split, new: Split, label: str) -> Value:
        """Move from one split to another. Each element travels at most once."""
        own, now = self.own_size(new), (label, IssuePolicy.ON_DEMAND, self.time)
        if old.axis == new.axis:
            rows = moveaxis(x, old.axis, 0)
            route = Route(RESPLIT, _row_bytes(rows, 1), old.sizes, new.sizes)
            return moveaxis(self._moved(rows, route, (own, *rows.shape[1:]), *now), 0, old.axis)
        blocks = moveaxis(x, (new.axis, old.axis), (0, 1))
        route = Route(ALL_TO_ALL, _row_bytes(blocks, 2), old.sizes, new.sizes)
        rest = blocks.shape[2:]
        received = self._moved(blocks, route, (own * sum(old.sizes), *rest), *now)
        runs, start = [], 0
        for size, ranks in itertools.groupby(old.sizes):
            count = len(list(ranks))
            run = reshape(narrow(received, 0, start, count * own * size), (count, own, size, *rest))
            runs.append(reshape(moveaxis(run, 0, 1), (own, count * size, *rest)))
            start += count * own * size
        order = [new.axis, old.axis, *(n for n in range(x.ndim) if n not in (new.axis, old.axis))]
        return permute_dims(concat(runs, 1), list(map(order.index, range(x.ndim))))

    def ragged(
        self, rows: Value, route: Route, counts: tuple[Value, Value], count: int, label: str
    ) -> Value:
        """Return `count` rows of an all-to-all, in which only so many go to each rank and come."""
        route = route._replace(unit=_row_bytes(rows, 1), is_ragged=True)
        now, both = (IssuePolicy.ON_DEMAND, self.time), concat(counts).astype(dtypes.INT32)
        return self._moved(rows, route, (count, *rows.shape[1:]), label, *now, both)

    def _moved(
        self,
        x: Value,
        route: Route,
        shape: Shape,
        label: str,
        policy: IssuePolicy,
        ready: int,
        *counts: Value,
    ) -> Value:
        results = self.graph.apply(Collective((route,), (shape,), (label,)), x, *counts)
        nbytes = route.unit * sum(route.destinations or route.sources)
        self.requests.append(Request(results.node, policy, ready, self.time, nbytes))
        return element(results, 0)


def _row_bytes(x: Value, leading_axes: int) -> int:
    return math.prod(x.type.extents[leading_axes:]) * x.dtype.itemsize


def _reduced(terms: Value, combine: str) -> Value:
    """Reduce along the first axis. A few terms are a map, which fuses with whatever follows."""
    wide = terms.astype(dtypes.widened(terms.dtype))
    if terms.type.extents[0] > _MOST_IN_A_ROW:
        total = terms.graph.apply(_REDUCTIONS[combine]((0,)), wide)
        if combine == "add" and terms.dtype in dtypes.FLOATS:
            # A reduction starts from 0.0, and a row that was looked up must keep its -0.0.
            is_negative = terms.graph.apply(AllTrue((0,)), elementwise.signbit(wide))
            total = where(is_negative & (total == 0), terms.graph.full((), -0.0, wide.dtype), total)
        return reshape(total, terms.shape[1:]).astype(terms.dtype)
    total = functools.reduce(getattr(elementwise, combine), unstack(wide))
    return total.astype(terms.dtype)
