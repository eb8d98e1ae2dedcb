"""SPMD sharding: one graph becomes a copy for each context, with collectives between them.

Every value is replicated, split along an axis, or a partial result. Each op says how it can work
on split operands, and where they lie otherwise a collective is inserted.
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
from graphc.ir.types import Shape, TensorType
from graphc.ops import collective
from graphc.ops.collective import Shard, beside, materialize
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Input, Like, State
from graphc.ops.movement import reshape
from graphc.ops.scan import Carry, Scan
from graphc.ops.slicing import concat, narrow
from graphc.ops.tuples import GetTupleElement
from graphc.passes.rewrite import Draft, compiler_site
from graphc.passes.shard_scans import ScanShardings, StartOver
from graphc.passes.storage import Storage

# Gradients are exchanged a bucket at a time: large enough to pay for the launches, and small enough
# that the first is under way while the backward pass goes on.
_BUCKET_BYTES = 8 << 20
_RELUCTANCE = 1000  # to move a value away from a split that the user asked for


@dataclass(frozen=True)
class Sharded:
    """A sharded computation, with a leaf or a result for each shard of the original's."""

    computation: Computation
    storage: Storage
    outputs: tuple[tuple[Sharding, int], ...]  # how each lies, and in how many shards


@dataclass(frozen=True)
class Optimized:
    """A computation after the passes, with its fault flag's messages and its sharding."""

    computation: Computation
    faults: dict[int, str]
    sharded: Sharded | None
    output_shapes: Sequence[Shape] | None = None  # if it is padded: those that are still known


def shard_key(name: str, number: int) -> str:
    return f"{name}[{number}]"


def shard(
    computation: Computation,
    count: int,
    storage: Storage,
    flags: int,
    delivered: Sequence[Sharding] | None = None,
) -> Sharded:
    """Shard a computation over `count` contexts.

    Outputs lie as they come out, and the last `flags` of them on the first context only. Or else
    they lie as `delivered` says, and the flags on every context.
    """
    sharder = _sharded(computation, count, storage)
    updates: dict[str, Value] = {}
    outputs, shardings = [], []
    for name, node in computation.updates.items():
        shards = sharder.deliver(node, storage.of_state(name))
        updates |= {shard_key(name, number): x for number, x in enumerate(shards)}
    for position, node in enumerate(computation.outputs):
        is_flag = position >= len(computation.outputs) - flags
        sharding = sharder.natural[node] if delivered is None or is_flag else delivered[position]
        sharding = REPLICATED if sharding is PARTIAL else sharding
        shards = sharder.deliver(node, sharding)
        shards = shards[:1] if is_flag and delivered is None else shards
        shardings.append((sharding, len(shards)))
        outputs += shards
    return Sharded(Draft(sharder.graph, outputs, updates).finish(), storage, tuple(shardings))


def _sharded(computation: Computation, count: int, storage: Storage) -> _Sharder:
    scans = ScanShardings()
    while True:
        sharder = _Sharder(computation, count, storage, scans)
        with suppress(StartOver):
            for node in computation.live_nodes():
                with sharder.graph.building(computation.dag[node].site):
                    sharder.add(node)
            return sharder


class _Sharder:
    def __init__(
        self, computation: Computation, count: int, storage: Storage, scans: ScanShardings
    ) -> None:
        self._scans, self._results = scans, dict[int, list[Sharding]]()
        self.dag, self.count, self.storage = computation.dag, count, storage
        self.graph = Builder()
        self.natural: dict[int, Sharding] = {}  # how each node comes out
        self._shards: dict[tuple[int, Sharding], list[Value]] = {}
        self._combine: dict[int, str] = {}  # of the partial nodes
        self._unreduced: dict[int, None] = {}
        self._asked_for: set[int] = set()
        self._owners: dict[int, Split] = {}  # of rows that are right only where the table has them

    def add(self, node: int) -> None:
        op, operands, type_ = self.dag[node].op, self.dag.operands(node), self.dag[node].type
        if isinstance(op, Input | State):
            self._add_leaf(node, op)
        elif isinstance(op, Scan):
            self._add_scan(node, op)
        elif isinstance(op, GetTupleElement):
            self._add_element(node, op.number)
        elif self._scans.is_whole(self.dag[node].loops):
            self._apply(node, Partition((REPLICATED,) * len(operands), REPLICATED))
        elif owners := [self._owners[each] for each in operands if each in self._owners]:
            self._add_owned(node, owners[0])
        elif isinstance(op, Carry):
            self._apply(node, Partition((), self._scans.of_carry(op)))
        elif isinstance(op, Shard):
            wanted = self._hinted(op, operands[0])
            self._record(node, wanted, self.shards(operands[0], wanted), is_asked_for=op.is_firm)
        elif self._keeps_partial(op, operands):
            for operand in operands:
                self._unreduced.pop(operand, None)
            self._combine[node] = self._combine[operands[0]]
            self._apply(node, Partition((PARTIAL,) * len(operands), PARTIAL))
        elif isinstance(op, Like) and self.natural[operands[0]] is PARTIAL:
            shards = [self.graph.apply(op.as_full(type_)) for _ in self._contexts()]
            self._record(node, REPLICATED, shards)
        else:
            self._combine[node] = op.combine
            self._partition(node)

    def shards(self, node: int, wanted: Sharding) -> list[Value]:
        """Return the node's value on each context, lying as `wanted`."""
        if (node, wanted) not in self._shards:
            if self.dag[node].loops and self.natural[node] is not REPLICATED:
                self._scans.repeat_whole(self.dag[node].loops)
            if self.natural[node] is PARTIAL and wanted is REPLICATED:
                self._all_reduce(self._bucket_of(node))
            else:
                self._shards[node, wanted] = self._convert(node, wanted)
        return self._shards[node, wanted]

    def deliver(self, node: int, wanted: Sharding) -> list[Value]:
        with self.graph.building(self.dag[node].site):
            return [materialize(x) for _, x in beside(self.shards(node, wanted))]

    def _contexts(self) -> Iterator[int]:
        for number in range(self.count):
            with self.graph.pinned(number):
                yield number

    def _record(
        self, node: int, sharding: Sharding, shards: list[Value], is_asked_for: bool = False
    ) -> None:
        self.natural[node], self._shards[node, sharding] = sharding, shards
        if sharding is PARTIAL:
            if self.dag[node].loops:
                self._scans.repeat_whole(self.dag[node].loops)
            self._unreduced[node] = None
        if is_asked_for and isinstance(sharding, Split):
            self._asked_for.add(node)

    def _add_leaf(self, node: int, op: Input | State) -> None:
        is_state = isinstance(op, State)
        sharding = self.storage.of_state(op.key) if is_state else self.storage.of_input(op.key)
        shards = [
            self.graph.apply(
                type(op)(shard_key(op.key, n), self._local(node, sharding, n).shape, op.dtype)
            )
            for n in self._contexts()
        ]
        self._record(node, sharding, shards, is_asked_for=is_state)

    def _add_scan(self, node: int, op: Scan) -> None:
        operands = self.dag.operands(node)
        types = [self.dag[operand].type for operand in operands]
        inner = self._scans.of_results(op, types, [self.natural[operand] for operand in operands])
        carries, ys = inner[: op.carries], inner[op.carries :]
        self._results[node] = carries + [
            x.along(x.axis + 1) if isinstance(x, Split) else x for x in ys
        ]
        self._apply(node, Partition((*carries, *inner), REPLICATED))

    def _add_element(self, node: int, number: int) -> None:
        """A tuple's elements lie as the tuple does, except a scan's, which each lie their way."""
        (results,) = self.dag.operands(node)
        together = self.natural[results]
        own = self._results[results][number] if results in self._results else together
        self._apply(node, Partition((together,), own))
        if results in self._owners:
            self._owners[node] = self._owners[results]

    def _add_owned(self, node: int, table: Split) -> None:
        """Keep each row on its table's context, from `GatherRows` to `ScatterRows`."""
        whole = (REPLICATED,) * len(self.dag.operands(node))
        if self.dag[node].op.writes_in_place:
            self._apply(node, Partition((table, *whole[1:]), table, is_shifted=True))
        else:
            self._apply(node, Partition(whole, REPLICATED))
            self._owners[node] = table

    def _local(self, node: int, sharding: Sharding, number: int) -> TensorType:
        type_ = self.dag[node].type
        if not isinstance(sharding, Split):
            return type_
        return TensorType(sharding.shape_of(type_.extents, number), type_.dtype)

    def _hinted(self, op: Shard, operand: int) -> Sharding:
        if op.axis is None:
            return REPLICATED
        if isinstance(own := self.natural[operand], Split) and own.axis == op.axis:
            return own
        return Split.evenly(op.axis, self.dag[operand].type.extents[op.axis], self.count)

    def _keeps_partial(self, op: Op, operands: Sequence[int]) -> bool:
        """Whether to put off the exchange, so that it can share a bucket."""
        if not operands or not all(each in self._unreduced for each in operands):
            return False
        is_sum = op.is_addition and all(self._combine[each] == "add" for each in operands)
        is_sum &= self.dag[operands[0]].type.dtype not in dtypes.HALVES  # each would round again
        return is_sum or op.is_permutation

    def _partition(self, node: int) -> None:
        """Apply the op under the partition that moves the fewest bytes."""
        dag, operands = self.dag, self.dag.operands(node)
        types = [dag[operand].type for operand in operands]
        proposals = (
            dag[node].op.shard(slot, sharding, *types)
            for slot, operand in enumerate(operands)
            if isinstance(sharding := self.natural[operand], Split)
        )

        def bytes_moved(partition: Partition) -> int:
            moved = dag[node].type.nbytes if partition.result is PARTIAL else 0
            for operand, wanted in zip(operands, partition.operands, strict=True):
                if not any((operand, each) in self._shards for each in (wanted, REPLICATED)):
                    weight = _RELUCTANCE if operand in self._asked_for else 1
                    moved += weight * dag[operand].type.nbytes
            return moved

        def is_possible(partition: Partition) -> bool:
            """An op that takes a partial operand adds the shards, so they must be a sum's."""
            pairs = zip(operands, partition.operands, strict=True)
            partial = (x for x, wanted in pairs if wanted is self.natural[x] is PARTIAL)
            return all(self._combine[x] == "add" for x in partial)

        everywhere = Partition((REPLICATED,) * len(operands), REPLICATED)
        offers = list(filter(is_possible, filter(None, proposals)))
        self._apply(node, best := min(offers, key=bytes_moved, default=everywhere))
        if best.is_local:
            self._owners[node] = cast(Split, best.operands[0])
        # The rows of a split table go on to the contexts that have their indices.
        homes = [offer.result for offer in offers if isinstance(offer.result, Split)]
        if best.is_shifted and best.result is PARTIAL and homes:
            self._record(node, homes[0], self.shards(node, homes[0]))

    def _apply(self, node: int, partition: Partition) -> None:
        op, operands = self.dag[node].op, self.dag.operands(node)
        arguments = list(map(self.shards, operands, partition.operands))
        shards = []
        for number in self._contexts():
            own = [each[number] for each in arguments]
            type_ = self._local(node, partition.result, number)
            if op.kind is Kind.REDUCTION and own[0].size == 0:
                shards.append(op.on_empty(type_, *own))
            elif partition.is_shifted and isinstance(split := partition.operands[0], Split):
                shards.append(op.shifted(split.ranges[number].start, *own))
            else:
                shards.append(self.graph.apply(op.resized(type_.shape), *own))
        follows = any(
            operand in self._asked_for and wanted == self.natural[operand]
            for operand, wanted in zip(operands, partition.operands, strict=True)
        )
        self._record(node, partition.result, shards, follows)

    def _convert(self, node: int, wanted: Sharding) -> list[Value]:
        natural = self.natural[node]
        own = self._shards[node, natural]
        if wanted is PARTIAL:
            first, type_ = self.shards(node, REPLICATED)[0], self.dag[node].type
            return [
                self.graph.zeros(type_.shape, type_.dtype) if n else first for n in self._contexts()
            ]
        if not isinstance(wanted, Split):
            assert isinstance(natural, Split)
            return collective.all_gather(own, natural.axis)
        if (node, REPLICATED) in self._shards:
            return collective.split(self._shards[node, REPLICATED], wanted)
        if isinstance(natural, Split):
            return collective.resplit(own, natural, wanted)
        self._unreduced.pop(node, None)
        return collective.reduce_scatter(own, wanted, self._combine[node])

    def _bucket_of(self, node: int) -> list[int]:
        """List `node` and the partial values of its kind that were computed about the same time."""
        kind = self.dag[node].type.dtype, self._combine[node]
        bucket: list[int] = []
        for each in sorted({node, *self._unreduced}):
            if (self.dag[each].type.dtype, self._combine[each]) == kind:
                bucket.append(each)
                if sum(self.dag[member].type.nbytes for member in bucket) >= _BUCKET_BYTES:
                    if node in bucket:
                        break
                    bucket = []
        return bucket

    def _all_reduce(self, bucket: list[int]) -> None:
        counts = {node: self.dag[node].type.count for node in bucket}
        bucket.sort(key=lambda node: -(counts[node] & -counts[node]))  # keeps vectors aligned
        with self.graph.building(compiler_site("all-reduce")):
            packed = [
                concat([reshape(self._shards[node, PARTIAL][n], counts[node]) for node in bucket])
                for n in self._contexts()
            ]
            totals, start = collective.all_reduce(packed, self._combine[bucket[0]]), 0
            for node in bucket:
                self._unreduced.pop(node, None)
                self._shards[node, REPLICATED] = [
                    reshape(narrow(total, 0, start, counts[node]), self.dag[node].type.shape)
                    for _, total in beside(totals)
                ]
                start += counts[node]
