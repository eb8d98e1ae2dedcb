"""Choosing attention's engine and tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphc.card import Card
from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ir.types import TensorType, TupleType
from graphc.kernels.attention.bits import through_bits
from graphc.kernels.attention.masks import MaskSimplifier, gathers_each_score
from graphc.kernels.config import ceil_div
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.gemm.tiles import STAGING_BYTES
from graphc.kernels.layouts import VECTOR_BYTES, find_strides
from graphc.ops.attention import (
    BIAS,
    DKV,
    FEWEST_QUERIES,
    FORWARD,
    KEEP,
    KEY,
    LARGEST_HEAD,
    QUERY,
    VALUE,
    Attention,
)
from graphc.ops.collective import materialize
from graphc.ops.core import Builder, Value
from graphc.ops.movement import permute_dims
from graphc.ops.tuples import elements
from graphc.passes.simplify import simplify

TIME_MAJOR = 0, 2, 1, 3
_LIKE = {"output": QUERY, "query": QUERY, "key": KEY, "value": VALUE}  # the results' operands
_MOST_PADDING = 4  # times the work in mma.sync's tiles, from which wgmma is slower on small heads
_BARRIER_BYTES = 256
_DEEPEST = 8  # maps between a projection and attention
_MOST_KEYS_FOR_BITS = 32  # times a head's size, so that memory stays linear in the sequence


@dataclass(frozen=True)
class AttentionTile:
    """A block's `block_m` queries, or keys, and the `block_n` of the others in each step."""

    engine: Engine
    block_m: int
    block_n: int
    head_dim: int  # padded
    itemsize: int
    owned: int  # the arrays of which it owns rows
    own_stages: int = 1
    stages: int = 2

    @property
    def shared_bytes(self) -> int:
        rows = self.own_stages * self.owned * self.block_m + self.stages * self.block_n
        staging = self.block_m // 16 * STAGING_BYTES
        if self.engine is Engine.WGMMA:
            return rows * self.head_dim * self.itemsize + staging + _BARRIER_BYTES
        planes = 2 if self.engine is Engine.MMA and self.itemsize == 4 else 1
        return max(planes * rows * (self.head_dim * self.itemsize + VECTOR_BYTES), staging)


@dataclass(frozen=True)
class FlashAttention(Attention):
    """Attention in tiles. Results that are `time_major` have their heads and time swapped."""

    tile: AttentionTile
    time_major: tuple[bool, ...]
    stores_bias: bool = False  # since computing it would hold up the tensor cores

    def rereads(self, slot: int) -> bool:
        return self.stores_bias if slot == BIAS else super().rereads(slot)

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> TupleType:
        pairs = zip(super().infer(q, k, v, *rest).members, self.time_major, strict=True)
        return TupleType.of(
            TensorType(tuple(x.shape[axis] for axis in TIME_MAJOR), x.dtype) if is_turned else x
            for x, is_turned in pairs
        )

    def reference(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        pairs = zip(super().reference(*operands), self.time_major, strict=True)
        return tuple(x.transpose(TIME_MAJOR) if is_turned else x for x, is_turned in pairs)


def choose_tile(op: Attention, q: TensorType, v: TensorType, card: Card) -> AttentionTile | None:
    """Return the largest tile of the fastest engine that fits the card, if any does."""
    head_dims, dtype = (q.extents[3], v.extents[3]), q.dtype
    extents = q.extents[2], v.extents[2], max(head_dims)
    fits_wgmma = dtype in dtypes.HALVES and all(x <= 128 and x % 8 == 0 for x in head_dims)
    padding = _padded(extents, 128, 128, 64) / _padded(extents, 64, 64, 16)
    if card.has_wgmma and fits_wgmma and (max(head_dims) > 32 or padding < _MOST_PADDING):
        tiles = _wgmma_tiles(op, max(head_dims), dtype)
    else:
        tiles = _warp_tiles(op, extents, dtype, card)
    return next((tile for tile in tiles if tile.shared_bytes <= card.shared_bytes), None)


def _wgmma_tiles(op: Attention, head_dim: int, dtype: dtypes.DType) -> list[AttentionTile]:
    shape = 128, 64 if op.results == DKV else 128, _padded([head_dim], 64)
    pipelines = ((own, slots) for own in (2, 1) for slots in (8, 6, 5, 4))
    return [AttentionTile(Engine.WGMMA, *shape, dtype.itemsize, _owned(op), *x) for x in pipelines]


def _warp_tiles(
    op: Attention, extents: Sequence[int], dtype: dtypes.DType, card: Card
) -> list[AttentionTile]:
    """List the tiles of mma.sync, if the card has it for the type, and then those of FMA."""
    is_half, head_dim = dtype in dtypes.HALVES, _padded(extents[2:], 16)
    if head_dim > LARGEST_HEAD:
        return []
    shapes = [(Engine.FMA, *x) for x in ((64, 32), (32, 16), (16, 8))]
    if card.mma_rate(dtype) if is_half else dtype == dtypes.FLOAT32 and card.splits_float32:
        step = 64 if is_half and head_dim <= 64 else 32
        # More warps share the work of splitting a float32 tile.
        largest = [(128, step)] * (not is_half and min(extents[:2]) > 64) + [(64, step)]
        shapes = [(Engine.MMA, *x) for x in (*largest, (32, 16), (16, 16))] + shapes
    return [AttentionTile(*x, head_dim, dtype.itemsize, _owned(op)) for x in shapes]


def _owned(op: Attention) -> int:
    return 1 if op.results == FORWARD else 2


def _padded(extents: Sequence[int], *units: int) -> int:
    pairs = zip(extents, units, strict=True)
    return math.prod(max(ceil_div(extent, unit), 1) * unit for extent, unit in pairs)


def tile_attention(computation: Computation, card: Card) -> Computation:
    """Give each attention its tile, or where none would serve, expand it into ordinary ops."""
    masks, ops = MaskSimplifier(), (computation.dag[x].op for x in computation.live_nodes())
    has_gradients = any(isinstance(op, Attention) and op.results != FORWARD for op in ops)

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> list[Value] | None:
        if type(op) is not Attention:
            return None
        q, v = operands[QUERY], operands[VALUE]
        tile = choose_tile(op, q.type, v.type, card)
        if tile is None or q.type.extents[2] < FEWEST_QUERIES or q.size == 0:
            return op.expanded(*operands)
        operands = [*map(_in_order_of_source, operands[:3]), *operands[3:]]
        # A result lies like its operand, which is how the layers around it will want it.
        turned = tuple(x in _LIKE and _is_time_major(operands[_LIKE[x]]) for x in op.results)
        operands, is_causal = masks.simplified(operands)
        keep = operands[KEEP]
        is_small = keep.type.extents[3] <= _MOST_KEYS_FOR_BITS * q.type.extents[3]
        if has_gradients and is_small and keep.op.uniform_value is None:
            operands[KEEP] = through_bits(keep)
        options = op.scale, op.is_causal or is_causal, op.masked_rows
        tiled = FlashAttention(
            op.results, *options, tile, turned, gathers_each_score(operands[BIAS])
        )
        pairs = zip(elements(graph.apply(tiled, *operands)), turned, strict=True)
        return [permute_dims(x, TIME_MAJOR) if is_turned else x for x, is_turned in pairs]

    return simplify(computation, rule) if computation.has(Attention) else computation


def _is_time_major(x: Value) -> bool:
    found = find_strides(x.graph.dag, x.node)
    return found is not None and 0 < found[2][1] < found[2][2]


def _in_order_of_source(x: Value) -> Value:
    """Store a map of a projection's heads, such as a rotary embedding, as the projection lies."""
    source = x
    for _ in range(_DEEPEST):
        if not source.op.is_elementwise:
            break
        whole = (each for each in source.operands if not each.op.is_broadcast)
        source = next(whole, source)
    if source is x or not _is_time_major(source):
        return x
    return permute_dims(materialize(permute_dims(x, TIME_MAJOR)), TIME_MAJOR)
