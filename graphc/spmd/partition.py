"""Sharding propagation, which turns a computation into that of one rank.

Every value is replicated, split along an axis, or a partial result. Each op says how it can work
on split operands, and where they are sharded otherwise a collective is inserted. The decisions
rest on the whole arrays' sizes, so they are the same on every rank.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Kind, Op
from graphc.ir.sharding import PARTIAL, REPLICATED, Partition, Sharding, Split
from graphc.ir.types import Shape
from graphc.ops.collective import Shard
from graphc.ops.core import Value
from graphc.ops.creation import Input, Like, State
from graphc.ops.scan import Carry, Scan
from graphc.ops.tuples import GetTupleElement
from graphc.passes.rewrite import Draft
from graphc.spmd.collectives import RankBuilder
from graphc.spmd.divergence import divergent_cut, with_exchanges
from graphc.spmd.lookups import Lookups
from graphc.spmd.order import sequenced
from graphc.spmd.scans import ScanShardings, StartOver
from graphc.spmd.shards import Shards
from graphc.spmd.storage import Storage, splits_of_updates

_RELUCTANCE = 1000  # to move a value away from a split that the user asked for


@dataclass(frozen=True)
class Sharded:
    """One rank's computation. If it has collectives, their last token follows its outputs."""

    computation: Computation
    storage: Storage
    outputs: tuple[Sharding, ...]
    updated: tuple[str, ...]  # on any rank
    splits: frozenset[tuple[int, ...]]  # ranks with equal sizes in all these have one computation


@dataclass(frozen=True)
class Optimized:
    """A computation after the passes, with its fault flag's messages and its sharding."""

    computation: Computation
    faults: dict[int, str]
    sharded: Sharded | None
    output_shapes: Sequence[Shape] | None = None  # if it is padded: those that are still known


def shard(
    computation: Computation,
    count: int,
    rank: int,
    storage: Storage,
    delivered: Sequence[Sharding] | None = None,
) -> Sharded:
    """Return the computation of one of `count` ranks.

    The first outputs are sharded as `delivered` says, and the others as they come out.
    """
    scans = ScanShardings()
    while True:
        with suppress(StartOver):
            sharder = _Sharder(computation, RankBuilder(count, rank), storage, scans)
            sharded = sharder.run(delivered or ())
            if not (cut := sharder.divergent_cut()):
                return sharded
            computation = with_exchanges(computation, cut)


class _Sharder:
    def __init__(
        self, computation: Computation, rank: RankBuilder, storage: Storage, scans: ScanShardings
    ) -> None:
        self._computation, self.dag, self._storage = computation, computation.dag, storage
        self._rank, self.graph, self._scans = rank, rank.graph, scans
        self._shards = Shards(self.dag, rank, scans, storage.gathered_bytes)
        self._natural, self._weights = self._shards.natural, self._shards.weights
        self._lookups = Lookups(computation, storage, rank, self._shards)
        self._updating = splits_of_updates(computation, storage)
        self._results: dict[int, list[Sharding]] = {}  # of the scans
        self._asked_for: set[int] = set()
        self._owners: dict[int, Split] = {}  # of rows that are right only where the table has them
        self._stand_ins: dict[int, int] = {}
        self._times: list[int] = []  # of the rank's nodes

    def run(self, delivered: Sequence[Sharding]) -> Sharded:
        computation, storage, rank = self._computation, self._storage, self._rank
        for node in computation.live_nodes():
            if not self._can_wait(node):
                self._reach([node])
        self._reach(computation.results)
        natural = (self._natural[node] for node in computation.outputs[len(delivered) :])
        shardings = *delivered, *(REPLICATED if x is PARTIAL else x for x in natural)
        updates = {
            name: self._delivered(node, storage.of_state(name))
            for name, node in computation.updates.items()
        }
        draft = Draft(
            self.graph, list(map(self._delivered, computation.outputs, shardings)), updates
        )
        own = sequenced(
            draft, rank.requests, self._times, self._stand_ins, self._weights.bucket_bytes
        )
        return Sharded(own, storage, shardings, tuple(updates), frozenset(rank.splits))

    def divergent_cut(self) -> set[int]:
        """After `run`, return the nodes to exchange so that replicas stay bit-identical."""
        natural = self._natural
        if not any(isinstance(x, Split) and len(set(x.sizes)) > 1 for x in natural.values()):
            return set()
        whole = {node for node, sharding in natural.items() if sharding is REPLICATED}
        return divergent_cut(self._computation, (whole - set(self._owners)) | self._shards.redone)

    def _can_wait(self, node: int) -> bool:
        """Whether it is a map of a partial value. Until it is needed, that can join a bucket."""
        (op, _, _, loops), operands = self.dag[node], self.dag.operands(node)
        if (
            loops
            or not (op.is_elementwise or op.is_permutation)
            or self._keeps_partial(op, operands)
        ):
            return False
        return any(self._natural.get(x, PARTIAL) is PARTIAL for x in operands)

    def _reach(self, nodes: Sequence[int]) -> None:
        for node in self.dag.back_to(self._natural, nodes):
            if node not in self._natural:
                with self.graph.building(self.dag[node].site):
                    self._add(node)
                self._tick()

    def _tick(self) -> None:
        self._times += [self._rank.time] * (len(self.graph.dag) - len(self._times))
        self._rank.time += 1

    def _delivered(self, node: int, wanted: Sharding) -> Value:
        with self.graph.building(self.dag[node].site):
            value = self._shards.of(node, wanted)
        self._tick()
        return value

    def _add(self, node: int) -> None:
        op, operands, type_ = self.dag[node].op, self.dag.operands(node), self.dag[node].type
        if isinstance(op, Input | State):
            self._add_leaf(node, op)
        elif isinstance(op, Scan):
            self._add_scan(node, op)
        elif isinstance(op, GetTupleElement):
            self._add_element(node, op.number)
        elif isinstance(op, Like):
            own = self._natural[operands[0]]
            own = own if isinstance(own, Split) else REPLICATED
            value = self.graph.apply(op.as_full(self._rank.local(type_, own)))
            self._record(node, own, value, operands[0] in self._asked_for)
        elif self._scans.is_whole(self.dag[node].loops):
            self._apply(node, Partition((REPLICATED,) * len(operands), REPLICATED))
        elif owners := [self._owners[each] for each in operands if each in self._owners]:
            self._add_owned(node, owners[0])
        elif self._lookups.is_partial_norm(node):
            self._shards.combine[node] = op.combine
            self._apply(node, Partition((REPLICATED,), PARTIAL))
        elif isinstance(op, Carry):
            self._apply(node, Partition((), self._scans.of_carry(op)))
        elif isinstance(op, Shard):
            wanted = self._hinted(op, operands[0])
            self._record(node, wanted, self._shards.of(operands[0], wanted), op.is_firm)
        elif self._keeps_partial(op, operands):
            for operand in operands:
                self._shards.unreduced.pop(operand, None)
            self._shards.combine[node] = self._shards.combine[operands[0]]
            self._apply(node, Partition((PARTIAL,) * len(operands), PARTIAL))
            self._set_aside(node)
        elif all(self._natural[x] is REPLICATED for x in operands) and self._weights.try_add(node):
            self._natural[node] = REPLICATED
        else:
            self._shards.combine[node] = op.combine
            self._scatter_gradients(operands)
            if not self._lookups.try_pool(node):
                self._partition(node)
            self._set_aside(node)

    def _record(
        self, node: int, sharding: Sharding, value: Value, is_asked_for: bool = False
    ) -> None:
        self._shards.record(node, sharding, value)
        if is_asked_for and isinstance(sharding, Split):
            self._asked_for.add(node)

    def _add_leaf(self, node: int, op: Input | State) -> None:
        is_state, storage = isinstance(op, State), self._storage
        sharding = storage.of_state(op.key) if is_state else storage.of_input(op.key)
        shape = self._rank.local(self.dag[node].type, sharding).shape
        value = self.graph.apply(op.resized(shape))
        if is_state and op.key in storage.gathered:
            self._weights.add_param(node, cast(Split, sharding), value)
            self._natural[node] = REPLICATED
        else:
            self._record(node, sharding, value, is_asked_for=is_state)

    def _add_scan(self, node: int, op: Scan) -> None:
        operands = self.dag.operands(node)
        types = [self.dag[operand].type for operand in operands]
        shardings = [self._natural[operand] for operand in operands]
        inner = self._scans.of_results(op, self.dag[node].loops, types, shardings)
        carries, ys = inner[: op.carries], inner[op.carries :]
        self._results[node] = carries + [
            x.along(x.axis + 1) if isinstance(x, Split) else x for x in ys
        ]
        self._apply(node, Partition((*carries, *inner), REPLICATED))

    def _add_element(self, node: int, number: int) -> None:
        """A tuple's elements have its sharding, except a scan's, which each have their own."""
        (results,) = self.dag.operands(node)
        together = self._natural[results]
        own = self._results[results][number] if results in self._results else together
        self._apply(node, Partition((together,), own))
        if results in self._owners:
            self._owners[node] = self._owners[results]

    def _add_owned(self, node: int, table: Split) -> None:
        """Keep each row on its table's rank, from `GatherRows` to `ScatterRows`."""
        whole = (REPLICATED,) * len(self.dag.operands(node))
        if self.dag[node].op.writes_in_place:
            self._apply(node, Partition((table, *whole[1:]), table, is_shifted=True))
        else:
            self._apply(node, Partition(whole, REPLICATED))
            self._owners[node] = table

    def _hinted(self, op: Shard, operand: int) -> Sharding:
        if op.axis is None:
            return REPLICATED
        if isinstance(own := self._natural[operand], Split) and own.axis == op.axis:
            return own
        return Split.evenly(op.axis, self.dag[operand].type.extents[op.axis], self._rank.count)

    def _keeps_partial(self, op: Op, operands: Sequence[int]) -> bool:
        """Whether to put off the exchange, so that it can share a bucket."""
        shards = self._shards
        if not operands or not all(
            x in shards.unreduced or self._is_set_aside(x) for x in operands
        ):
            return False
        is_sum = op.is_addition and all(shards.combine[each] == "add" for each in operands)
        is_sum &= self.dag[operands[0]].type.dtype not in dtypes.HALVES  # each would round again
        return is_sum or op.is_permutation

    def _set_aside(self, node: int) -> None:
        """Keep the gradient of a gathered param out of the buckets of all-reduces."""
        if node in self._updating:
            self._shards.unreduced.pop(node, None)

    def _is_set_aside(self, node: int) -> bool:
        return node in self._updating and self._natural.get(node) is PARTIAL

    def _scatter_gradients(self, operands: Sequence[int]) -> None:
        for node in filter(self._is_set_aside, operands):
            split = self._updating[node]
            self._record(node, split, self._shards.of(node, split))

    def _partition(self, node: int) -> None:
        """Apply the op under the partition that moves the fewest bytes."""
        dag, operands, shards = self.dag, self.dag.operands(node), self._shards

        def bytes_moved(partition: Partition) -> int:
            moved = dag[node].type.nbytes if partition.result is PARTIAL else 0
            for operand, wanted in zip(operands, partition.operands, strict=True):
                if not shards.is_at_hand(operand, wanted):
                    weight = _RELUCTANCE if operand in self._asked_for else 1
                    moved += weight * dag[operand].type.nbytes
            return moved

        def is_possible(partition: Partition) -> bool:
            """An op that takes a partial operand adds the shards, so they must be a sum's."""
            pairs = zip(operands, partition.operands, strict=True)
            partial = (x for x, wanted in pairs if wanted is self._natural[x] is PARTIAL)
            return all(shards.combine[x] == "add" for x in partial)

        everywhere = Partition((REPLICATED,) * len(operands), REPLICATED)
        offers = list(filter(is_possible, self._offers(node)))
        self._apply(node, best := min(offers, key=bytes_moved, default=everywhere))
        if best.is_local:
            self._owners[node] = cast(Split, best.operands[0])
        # The rows of a split table go on to the ranks that have their indices.
        homes = [offer.result for offer in offers if isinstance(offer.result, Split)]
        if best.is_shifted and best.result is PARTIAL and homes:
            self._lookups.send_home(node, cast(Split, best.operands[0]), homes[0])

    def _offers(self, node: int) -> Iterator[Partition]:
        """Yield the op's partition for each split operand.

        A gathered param's shards serve its update, a sum over it, and a lookup in it.
        """
        op, operands = self.dag[node].op, self.dag.operands(node)
        types = [self.dag[operand].type for operand in operands]
        takes_weights = node in self._updating or op.kind is Kind.REDUCTION
        for slot, operand in enumerate(operands):
            split = self._weights.splits.get(operand, self._natural[operand])
            offer = op.shard(slot, split, *types) if isinstance(split, Split) else None
            if offer and (operand not in self._weights or takes_weights or offer.is_shifted):
                yield offer

    def _apply(self, node: int, partition: Partition) -> None:
        op, operands = self.dag[node].op, self.dag.operands(node)
        routed = self._lookups.routed(node, partition)
        pairs = list(zip(operands, partition.operands, strict=True))
        own = [routed[n] if n in routed else self._shards.of(*pair) for n, pair in enumerate(pairs)]
        type_ = self._rank.local(self.dag[node].type, partition.result)
        if op.kind is Kind.REDUCTION and own[0].size == 0:
            value = op.on_empty(type_, *own)
            self._stand_ins[value.node] = own[0].node
        elif partition.is_shifted and isinstance(split := partition.operands[0], Split):
            value = op.shifted(self._rank.start(split), *own)
        else:
            value = self.graph.apply(op.resized(type_.shape), *own)
        follows = any(x in self._asked_for and wanted == self._natural[x] for x, wanted in pairs)
        self._record(node, partition.result, value, follows)
