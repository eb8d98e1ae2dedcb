"""The family of sorts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphc.card import Card
from graphc.fusion.fusion import Fusion
from graphc.ir.op import Op
from graphc.kernels.config import KernelConfig
from graphc.kernels.family import Family, LoweringOptions
from graphc.kernels.sort.merge import MergeConfig, in_merges
from graphc.kernels.sort.radix import RadixConfig, RadixPass, in_passes
from graphc.kernels.sort.tiles import MOST_COUNTED, TILE, TileConfig, TileSort
from graphc.ops.core import Value
from graphc.ops.scatter_rows import Sort
from graphc.ops.slicing import narrow
from graphc.ops.sort_keys import WORD, KeySort

_MOST_MERGED = 1 << 18  # keys in all, up to which launches cost more than searches


class SortFamily(Family):
    ops = Sort, KeySort, TileSort, RadixPass

    def lower(self, op: Op, operands: Sequence[Value], options: LoweringOptions) -> Value | None:
        if isinstance(op, KeySort):
            ordered = _sorted(op, operands[0])
            return narrow(ordered, ordered.ndim - 1, 0, op.keep or ordered.shape[-1])
        return _sorted_ids(op, *operands) if isinstance(op, Sort) and op.span is None else None

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        op, keys = fusion.leader, fusion.dag[fusion.dag.operands(fusion.group.leader)[0]].type
        shape = keys.count // keys.extents[-1], keys.extents[-1]
        if isinstance(op, Sort):
            assert op.span is not None, "`lower` cuts a sort into rounds"
            yield MergeConfig(*shape, op.run, op.span)
        elif isinstance(op, TileSort):
            yield TileConfig(*shape, op)
        else:
            assert isinstance(op, RadixPass)
            yield RadixConfig(*shape, op)

    def bytes_moved(self, fusion: Fusion) -> int:
        return sum(fusion.dag[node].type.nbytes for node in fusion.reads + fusion.writes)


def _sorted(op: KeySort, keys: Value) -> Value:
    """Return the keys in order: all of them, or at least those to `keep`."""
    if op.keep and op.keep <= MOST_COUNTED < keys.type.extents[-1]:
        while keys.shape[-1] != op.keep:  # a tournament of the tiles
            keys = keys.graph.apply(TileSort(op.bits, op.keep), keys)
        return keys
    if keys.type.extents[-1] <= TILE:
        return keys.graph.apply(TileSort(op.bits), keys)
    return in_passes(keys, range(op.bits)) if _are_many(keys) else in_merges(keys)


def _sorted_ids(op: Sort, keys: Value) -> Value:
    if op.shift is None or op.shift < WORD or not _are_many(keys):
        return in_merges(keys)
    return in_passes(keys, range(op.shift - WORD, WORD - 1))


def _are_many(keys: Value) -> bool:
    return keys.type.extents[-1] > TILE and keys.type.count > _MOST_MERGED
