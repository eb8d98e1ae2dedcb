"""Lookups in a table that is split by rows, for ids that are split by the batch."""

from __future__ import annotations

from graphc.ir.dag import Computation
from graphc.ir.sharding import PARTIAL, REPLICATED, Split
from graphc.ops.core import Value
from graphc.ops.indexing import Take
from graphc.ops.movement import reshape
from graphc.ops.passing import where
from graphc.ops.reduce import Reduce
from graphc.spmd.collectives import RankBuilder, Timing
from graphc.spmd.shards import Shards

_DEEPEST = 8  # maps between a lookup and the sum of its bags


class Lookups:
    """Sends the rows that each rank has looked up to the ranks that asked for them."""

    def __init__(self, computation: Computation, rank: RankBuilder, shards: Shards) -> None:
        self._dag, self._rank, self._shards = computation.dag, rank, shards
        self._tables: dict[int, Split] = {}  # of each lookup

    def send_home(self, node: int, table: Split, home: Split) -> None:
        """Make a lookup, which is partial, lie as its ids do."""
        self._tables[node] = table
        self._shards.record(node, home, self._shards.of(node, home))

    def try_pool(self, node: int) -> bool:
        """Reduce bags where their rows lie, so that a rank sends one row for each."""
        dag, rank, shards = self._dag, self._rank, self._shards
        if not (self._tables and isinstance(op := dag[node].op, Reduce)):
            return False
        (terms,) = dag.operands(node)
        home, chain = shards.natural[terms], self._chain(terms, _DEEPEST)
        lookups = [x for x in chain if x in self._tables]
        if len(lookups) != 1 or not isinstance(home, Split) or home.axis in op.axis:
            return False
        (lookup,), take = lookups, dag[lookups[0]].op
        assert isinstance(take, Take)
        table, ids = self._tables[lookup], shards.of(dag.operands(lookup)[1], REPLICATED)
        if not all(take.axis <= axis < take.axis + ids.ndim for axis in op.axis):
            return False
        own = {lookup: shards.of(lookup, PARTIAL)}
        for each in sorted(chain - {lookup}):
            operands = (
                own[x] if x in own else shards.of(x, REPLICATED) for x in dag.operands(each)
            )
            own[each] = rank.graph.apply(dag[each].op, *operands)
        rows, is_own = own[terms], self._is_own(ids, table)
        is_own = reshape(is_own, (*ids.shape, *[1] * (rows.ndim - take.axis - ids.ndim)))
        nothing = rank.graph.full((), op.identity(rows.dtype), rows.dtype)
        bags = rank.graph.apply(op, where(is_own, rows, nothing))
        timing = shards.label(node), Timing.ON_DEMAND, rank.time
        shards.record(node, home, rank.reduce_scatter(bags, home, op.combine, *timing))
        return True

    def _chain(self, node: int, depth: int) -> set[int]:
        """Return the lookups that maps make this node from, and those maps."""
        if node in self._tables:
            return {node}
        if not (depth and self._dag[node].op.is_elementwise):
            return set()
        found = set[int]().union(
            *(self._chain(x, depth - 1) for x in set(self._dag.operands(node)))
        )
        return found and found | {node}

    def _is_own(self, ids: Value, table: Split) -> Value:
        own = ids - self._rank.start(table).astype(ids.dtype)
        return (own >= 0) & (own < self._rank.own_size(table))
