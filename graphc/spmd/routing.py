"""Moving rows between the ranks that have their ids and those that hold them in a table.

Both ends sort the ids, and so know which rows a message has, and in which order.
"""

from __future__ import annotations

import numpy as np

from graphc.ir import dtypes
from graphc.ir.sharding import Split
from graphc.ops.core import Value
from graphc.ops.elementwise import minimum
from graphc.ops.indexing import take_checked
from graphc.ops.movement import reshape
from graphc.ops.passing import where
from graphc.ops.scatter_rows import Sort
from graphc.ops.searching import searchsorted
from graphc.routes import ALL_TO_ALL, Route
from graphc.spmd.collectives import RankBuilder


class _Groups:
    """A stable sort of positions by their labels, which are below `count`."""

    def __init__(self, labels: Value, count: int) -> None:
        self.labels, self.order = _sorted(labels)
        firsts = searchsorted(self.labels, labels.graph.arange(count + 1))
        self.firsts, self.sizes = firsts[:-1], firsts[1:] - firsts[:-1]
        self.places = _sorted(self.order)[1]  # of each position, in that order


class RowRouting:
    """The way of each row that a vector of ids names. The ids are replicated, and `batch` asks."""

    def __init__(self, rank: RankBuilder, ids: Value, batch: Split, table: Split) -> None:
        self._rank, self._ids, self._batch, self._table = rank, ids, batch, table
        self._is_own = is_own(rank, ids, table)
        askers = _rank_of(rank.graph.arange(ids.size), batch)
        self._held = _Groups(2 * askers + (~self._is_own).astype(dtypes.INT64), 2 * rank.count)
        self._asked = _Groups(_rank_of(rank.own_slice(ids, batch), table), rank.count)
        self._each, self._room = (1,) * rank.count, rank.own_size(batch)

    def from_owners(self, shard: Value, label: str) -> Value:
        """Return the rows of this rank's ids, given its shard of the table."""
        rank, asked, room = self._rank, self._asked, self._room
        own = self._ids - rank.start(self._table).astype(self._ids.dtype)
        rows = take_checked(
            shard, take_checked(where(self._is_own, own, 0), self._held.order, 0), 0
        )
        route = Route(ALL_TO_ALL, 0, self._each, self._batch.sizes)
        counts = self._held.sizes[::2], asked.sizes
        received = rank.ragged(rows, route, counts, rank.count * room, label)
        slots = (
            asked.labels * room
            + rank.graph.arange(room)
            - take_checked(asked.firsts, asked.labels, 0)
        )
        return take_checked(received, take_checked(slots, asked.places, 0), 0)

    def to_owners(self, rows: Value, label: str) -> Value:
        """Given rows for this rank's ids, return those of all the ids, with zeros for others'."""
        rank, asked, room = self._rank, self._asked, self._room
        places = minimum(asked.firsts[:, None] + rank.graph.arange(room), room - 1)
        sent = take_checked(rows, take_checked(asked.order, reshape(places, places.size), 0), 0)
        route = Route(ALL_TO_ALL, 0, self._batch.sizes, self._each)
        counts = asked.sizes, self._held.sizes[::2]
        received = rank.ragged(sent, route, counts, self._ids.type.count, label)
        is_kept = reshape(self._is_own, (self._ids.size, *[1] * (rows.ndim - 1)))
        return where(is_kept, take_checked(received, self._held.places, 0), 0)


def is_own(rank: RankBuilder, ids: Value, table: Split) -> Value:
    own = ids - rank.start(table).astype(ids.dtype)
    return (own >= 0) & (own < rank.own_size(table))


def _rank_of(positions: Value, split: Split) -> Value:
    ends = positions.graph.constant(np.cumsum(split.sizes[:-1]), dtypes.INT64)
    return searchsorted(ends, positions.astype(dtypes.INT64), side="right")


def _sorted(x: Value) -> tuple[Value, Value]:
    """Return small numbers in order, and the position that each had."""
    keys = x.graph.apply(Sort(), x << 32 | x.graph.arange(x.size))
    return keys >> 32, keys & (1 << 32) - 1
