"""Lookups in a table that is split by rows, for ids that are split by the batch."""

from __future__ import annotations

from typing import cast

from graphc.ir.dag import Computation, Dag
from graphc.ir.sharding import PARTIAL, REPLICATED, Partition, Split
from graphc.ops.core import Value
from graphc.ops.creation import State
from graphc.ops.indexing import Scatter, Take
from graphc.ops.movement import reshape
from graphc.ops.passing import Cast, where
from graphc.ops.reduce import Reduce, Sum
from graphc.ops.scatter_rows import ScatterRows, SegmentSum
from graphc.passes.row_updates import same_bytes
from graphc.spmd.collectives import IssuePolicy, RankBuilder
from graphc.spmd.routing import RowRouting, is_own
from graphc.spmd.shards import Shards
from graphc.spmd.storage import Storage

_LEAST_ROUTED_BYTES = 256 << 10  # below which sorting the ids costs more than sending zeros does
_DEEPEST = 8  # maps between a lookup and the sum of its bags


class Lookups:
    """Sends each row from its table's rank to the one that asked for it, and its gradient back."""

    def __init__(
        self, computation: Computation, storage: Storage, rank: RankBuilder, shards: Shards
    ) -> None:
        self._dag, self._rank, self._shards = computation.dag, rank, shards
        self._tables: dict[int, Split] = {}  # of each lookup
        self._for_owners = _needed_by_owners(computation, storage)
        self.disjoint: set[int] = set()  # replicated nodes that are zero in other ranks' rows

    def send_home(self, node: int, table: Split, home: Split) -> None:
        """Give a lookup, which is partial, the sharding of its ids."""
        (source, ids), shards = self._dag.operands(node), self._shards
        self._tables[node], type_ = table, self._dag[node].type
        if table.axis or home.axis or type_.nbytes < _LEAST_ROUTED_BYTES:
            shards.record(node, home, shards.of(node, home))
            return
        whole = shards.of(ids, REPLICATED)
        batch = Split(0, tuple(size * (whole.type.count // sum(home.sizes)) for size in home.sizes))
        routing = RowRouting(self._rank, reshape(whole, whole.size), batch, table)
        rows = routing.from_owners(shards.of(source, table), shards.label(node))
        shards.unreduced.pop(node)
        shards.record(node, home, reshape(rows, self._rank.local(type_, home).shape))

    def routed(self, node: int, partition: Partition) -> dict[int, Value]:
        """Return, by slot, the rows that a scatter need get only where the table has them."""
        op, operands, shards = self._dag[node].op, self._dag.operands(node), self._shards
        if isinstance(op, Scatter) and partition.is_shifted:
            table, shift = cast(Split, partition.operands[0]), 0
        elif isinstance(op, SegmentSum) and op.function == "add" and node in self._for_owners:
            table, shift = self._for_owners[node], op.shift
        else:
            return {}
        rows, ids = operands[-1], self._dag.operands(operands[0])[0] if shift else operands[1]
        batch, nbytes = shards.natural[rows], self._dag[rows].type.nbytes
        if (
            not isinstance(batch, Split)
            or op.axis
            or batch.axis
            or partition.operands[-1] is not REPLICATED
        ):
            return {}
        if (
            nbytes < max(_LEAST_ROUTED_BYTES, 1)
            or shards.gathered_bytes(rows) * self._rank.count <= nbytes
        ):
            return {}
        routing = RowRouting(self._rank, shards.of(ids, REPLICATED) >> shift, batch, table)
        self.disjoint |= {node} if shift else set()
        return {len(operands) - 1: routing.to_owners(shards.of(rows, batch), shards.label(rows))}

    def is_partial_norm(self, node: int) -> bool:
        """Whether it sums the squares of rows of which each rank has its own."""
        return bool(self.disjoint) and _squared_by(self._dag, node) in self.disjoint

    def try_pool(self, node: int) -> bool:
        """Reduce bags where their rows are stored, so that a rank sends one row for each."""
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
        rows = own[terms]
        is_kept = reshape(
            is_own(rank, ids, table), (*ids.shape, *[1] * (rows.ndim - take.axis - ids.ndim))
        )
        nothing = rank.graph.full((), op.identity(rows.dtype), rows.dtype)
        bags = rank.graph.apply(op, where(is_kept, rows, nothing))
        policy = shards.label(node), IssuePolicy.ON_DEMAND, rank.time
        shards.record(node, home, rank.reduce_scatter(bags, home, op.combine, *policy))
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


def _needed_by_owners(computation: Computation, storage: Storage) -> dict[int, Split]:
    """Find the nodes of which a rank needs only the rows that it writes to its shard of a table."""
    dag, needs = computation.dag, dict[int, set[Split | None]]()
    for node in computation.results:
        needs[node] = {None}
    for node in reversed(computation.live_nodes()):
        op, operands = dag[node].op, dag.operands(node)
        if _squared_by(dag, node) is not None:
            needs.setdefault(operands[0], set())
            continue
        for slot, operand in enumerate(operands):
            own = needs.get(node, set()) if op.is_elementwise else {None}
            if (
                isinstance(op, ScatterRows)
                and slot == 3
                and isinstance(x := dag[same_bytes(dag, operands[0])].op, State)
            ):
                split = storage.of_state(x.key)
                own = {split if isinstance(split, Split) and split.axis == op.axis == 0 else None}
            needs.setdefault(operand, set()).update(own)
    return {node: x for node, own in needs.items() if len(own) == 1 for x in own if x}


def _squared_by(dag: Dag, node: int) -> int | None:
    """Return the segment sums whose squares a node adds up, as clipping a sparse gradient does."""
    if not isinstance(dag[node].op, Sum) or dag[node].type.count != 1:
        return None
    (node,) = dag.operands(node)
    while isinstance(op := dag[node].op, Cast) or op.name == "square":
        (node,) = dag.operands(node)
    return node if isinstance(op, SegmentSum) else None
