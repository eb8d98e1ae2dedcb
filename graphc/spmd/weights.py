"""The params of a fully sharded program, which its ops see as replicated.

A weight is such a param, or a view or a map of some. It is built wherever it is read, from a
gather that serves for a short while only. So none stays in memory for the backward pass.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable

from graphc.ir.dag import Dag
from graphc.ir.op import Kind
from graphc.ir.sharding import REPLICATED, Sharding, Split
from graphc.ops.core import Value
from graphc.ops.passing import Cast
from graphc.spmd.collectives import IssuePolicy, RankBuilder

_DEEPEST = 8  # views and maps between a param and its weight
_BUCKETS, _BUCKET_BYTES = 32, (4 << 10, 32 << 20)
_KEPT_SHARE = 1 / 16  # of the params, which covers a layer that is recomputed


class ShardedWeights:
    """`other` returns a node that is no weight, with the sharding that is asked for."""

    def __init__(
        self, dag: Dag, rank: RankBuilder, nbytes: int, other: Callable[[int, Sharding], Value]
    ) -> None:
        self._dag, self._rank, self._other = dag, rank, other
        self.bucket_bytes = min(max(nbytes // _BUCKETS, _BUCKET_BYTES[0]), _BUCKET_BYTES[1])
        self.splits: dict[int, Split] = {}  # of the weights that the shards give with no gather
        self._depths: dict[int, int] = {}
        self._shards: dict[int, Value] = {}
        self._recent = OrderedDict[int, Value]()
        self._room = nbytes * _KEPT_SHARE

    def __contains__(self, node: int) -> bool:
        return node in self._depths

    def add_param(self, node: int, split: Split, shard: Value) -> None:
        self._depths[node], self.splits[node], self._shards[node] = 0, split, shard

    def try_add(self, node: int) -> bool:
        """Take in a node whose operands are all replicated, if it is a weight."""
        op, _, _, loops = self._dag[node]
        weights = [x for x in self._dag.operands(node) if x in self]
        depth = 1 + max((self._depths[x] for x in weights), default=_DEEPEST)
        if (
            loops
            or depth > _DEEPEST
            or not (op.is_elementwise or op.is_recomputed or op.kind is Kind.VIEW)
        ):
            return False
        self._depths[node], splits = depth, {self.splits.get(x) for x in weights}
        if op.is_elementwise and len(splits) == 1 and (split := splits.pop()):
            self.splits[node] = split
        return True

    def value(self, node: int, wanted: Sharding) -> Value:
        if wanted == self.splits.get(node):
            return self._shard(node)
        whole = self._whole(node, {})
        return self._rank.own_slice(whole, wanted) if isinstance(wanted, Split) else whole

    def _shard(self, node: int) -> Value:
        if node not in self._shards:
            split, operands = self.splits[node], self._dag.operands(node)
            own = [self._shard(x) if x in self else self._other(x, split) for x in operands]
            self._shards[node] = self._applied(node, own)
        return self._shards[node]

    def _whole(self, node: int, built: dict[int, Value]) -> Value:
        if node not in self:
            return self._other(node, REPLICATED)
        if node not in built and self._travels(node):
            built[node] = self._gathered(node)
        elif node not in built:
            built[node] = self._applied(
                node, [self._whole(x, built) for x in self._dag.operands(node)]
            )
        return built[node]

    def _travels(self, node: int) -> bool:
        """Whether it is a param, or one in a narrower type."""
        (op, type_, _, _), operands = self._dag[node], self._dag.operands(node)
        if not isinstance(op, Cast) or self._depths[node] != 1:
            return not operands
        return type_.nbytes < self._dag[operands[0]].type.nbytes

    def _gathered(self, node: int) -> Value:
        if node not in self._recent:
            label, split = self._name_of(node), self.splits[node]
            self._recent[node] = self._rank.all_gather(
                self._shard(node), split, label, IssuePolicy.PREFETCHED, 0
            )
            self._room -= self._dag[node].type.nbytes
        self._recent.move_to_end(node)
        while self._room < 0 and len(self._recent) > 1:
            self._room += self._dag[self._recent.popitem(last=False)[0]].type.nbytes
        return self._recent[node]

    def _name_of(self, node: int) -> str:
        (param,) = self._dag.operands(node) or [node]
        return f"{self._dag[param].op.attributes['key']} {self._dag[node].type}"

    def _applied(self, node: int, operands: list[Value]) -> Value:
        with (graph := self._rank.graph).building(self._dag[node].site):
            return graph.apply(self._dag[node].op, *operands)
