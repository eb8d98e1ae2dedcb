"""Each node's sharding, and resharding it to any other."""

from __future__ import annotations

from graphc.ir.dag import Dag
from graphc.ir.op import Kind
from graphc.ir.sharding import PARTIAL, REPLICATED, Sharding, Split
from graphc.ops.core import Value
from graphc.ops.movement import reshape
from graphc.ops.passing import where
from graphc.ops.slicing import concat, narrow
from graphc.passes.rewrite import compiler_site
from graphc.spmd.collectives import IssuePolicy, RankBuilder
from graphc.spmd.scans import ScanShardings
from graphc.spmd.weights import ShardedWeights

# Gradients are exchanged a bucket at a time: large enough to pay for the launches, and small enough
# that the first is under way while the backward pass goes on.
_BUCKET_BYTES = 8 << 20
_DEEPEST = 8  # views and maps that are repeated on every rank, so that less is gathered


class Shards:
    """The values that a rank has so far. Asking for another inserts a collective."""

    def __init__(
        self, dag: Dag, rank: RankBuilder, scans: ScanShardings, weight_bytes: int
    ) -> None:
        self._dag, self._rank, self._scans = dag, rank, scans
        self.weights = ShardedWeights(dag, rank, weight_bytes, self.of)
        self.natural: dict[int, Sharding] = {}  # how each node comes out
        self.combine: dict[int, str] = {}  # of the partial nodes
        self.unreduced: dict[int, None] = {}
        self.redone: set[int] = set()  # split nodes that every rank also computes whole
        self._values: dict[tuple[int, Sharding], Value] = {}
        self._times: dict[int, int] = {}

    def record(self, node: int, sharding: Sharding, value: Value) -> None:
        self.natural[node], self._values[node, sharding] = sharding, value
        self._times.setdefault(node, self._rank.time)
        if sharding is PARTIAL:
            if self._dag[node].loops:
                self._scans.repeat_whole(self._dag[node].loops)
            self.unreduced[node] = None

    def is_at_hand(self, node: int, wanted: Sharding) -> bool:
        """Whether the node can be resharded so without a collective."""
        if node in self.weights:
            return wanted == self.weights.splits.get(node)
        return any((node, each) in self._values for each in (wanted, REPLICATED))

    def of(self, node: int, wanted: Sharding) -> Value:
        if node in self.weights and wanted is not PARTIAL:
            return self.weights.value(node, wanted)
        if (node, wanted) not in self._values:
            if self._dag[node].loops and self.natural[node] is not REPLICATED:
                self._scans.repeat_whole(self._dag[node].loops)
            if self.natural[node] is PARTIAL and wanted is REPLICATED:
                self._all_reduce(self._bucket_of(node))
            else:
                self._values[node, wanted] = self._converted(node, wanted)
        return self._values[node, wanted]

    def label(self, node: int) -> str:
        return f"{self._dag[node].site.label} {self._dag[node].type}"

    def _converted(self, node: int, wanted: Sharding) -> Value:
        rank, natural = self._rank, self.natural[node]
        if wanted is PARTIAL:
            whole = self.of(node, REPLICATED)
            is_zero = self._dag[node].op.uniform_value == 0
            return (
                whole
                if is_zero
                else where(rank.number() == 0, whole, rank.graph.zeros((), whole.dtype))
            )
        if not isinstance(wanted, Split):
            return self._gathered(node)
        if (node, REPLICATED) in self._values:
            return rank.own_slice(self._values[node, REPLICATED], wanted)
        own, label = self._values[node, natural], self.label(node)
        if isinstance(natural, Split):
            return rank.resplit(own, natural, wanted, label)
        self.unreduced.pop(node, None)
        policy = IssuePolicy.BUCKETED, self._times[node]
        return rank.reduce_scatter(own, wanted, self.combine[node], label, *policy)

    def _gathered(self, node: int) -> Value:
        """Gather a split node; or if it only spreads out smaller ones, those."""
        (op, type_, site, _), rank, split = self._dag[node], self._rank, self.natural[node]
        assert isinstance(split, Split)
        if 2 * self.gathered_bytes(node) <= type_.nbytes and type_.nbytes:
            operands = [self.of(x, REPLICATED) for x in self._dag.operands(node)]
            self.redone.add(node)
            with rank.graph.building(site):
                return rank.graph.apply(op, *operands)
        own = self._values[node, split]
        return rank.all_gather(own, split, self.label(node), IssuePolicy.ON_DEMAND, rank.time)

    def gathered_bytes(self, node: int, depth: int = _DEEPEST) -> int:
        """Return the least that must be gathered to replicate a node."""
        op, type_, _, loops = self._dag[node]
        if self.is_at_hand(node, REPLICATED):
            return 0
        is_cheap = op.is_elementwise or op.kind is Kind.VIEW
        if (
            not (depth and is_cheap and isinstance(self.natural[node], Split))
            or loops
            or op.is_hint
        ):
            return type_.nbytes
        operands = set(self._dag.operands(node))
        return min(type_.nbytes, sum(self.gathered_bytes(x, depth - 1) for x in operands))

    def _bucket_of(self, node: int) -> list[int]:
        """List `node` and the partial values of its kind that were computed about the same time."""
        dag, bucket, nbytes = self._dag, list[int](), 0
        kind = dag[node].type.dtype, self.combine[node]
        for each in sorted({node, *self.unreduced}, key=self._times.__getitem__):
            if (dag[each].type.dtype, self.combine[each]) == kind:
                bucket.append(each)
                if (nbytes := nbytes + dag[each].type.nbytes) >= _BUCKET_BYTES:
                    if node in bucket:
                        break
                    bucket, nbytes = [], 0
        return bucket

    def _all_reduce(self, bucket: list[int]) -> None:
        counts = {node: self._dag[node].type.count for node in bucket}
        bucket.sort(key=lambda node: -(counts[node] & -counts[node]))  # keeps vectors aligned
        ready, combine = max(map(self._times.__getitem__, bucket)), self.combine[bucket[0]]
        with self._rank.graph.building(compiler_site("all-reduce")):
            packed = concat([reshape(self._values[x, PARTIAL], counts[x]) for x in bucket])
            total = self._rank.all_reduce(packed, combine, f"all-reduce {packed.type}", ready)
            start = 0
            for node in bucket:
                self.unreduced.pop(node, None)
                own = narrow(total, 0, start, counts[node])
                self._values[node, REPLICATED] = reshape(own, self._dag[node].type.shape)
                start += counts[node]
