"""Choosing attention's engine and tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphc.card import Card
from graphc.ir import dtypes
from graphc.ir.types import TensorType
from graphc.kernels.config import ceil_div
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.gemm.tiles import STAGING_BYTES
from graphc.kernels.layouts import VECTOR_BYTES
from graphc.ops.attention import DKV, FORWARD, LARGEST_HEAD, Attention

_MOST_PADDING = 4  # times the work in mma.sync's tiles, from which wgmma is slower on small heads
_BARRIER_BYTES = 256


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


def choose_tile(
    op: Attention, q: TensorType, v: TensorType, card: Card, is_batch_invariant: bool = False
) -> AttentionTile | None:
    """Return the largest tile of the fastest engine that fits the card, if any does.

    If it `is_batch_invariant`, the sequences' lengths have no say in the engine or in `block_n`.
    """
    head_dims, dtype = (q.extents[3], v.extents[3]), q.dtype
    extents = q.extents[2], v.extents[2], max(head_dims)
    fits_wgmma = dtype in dtypes.HALVES and all(x <= 128 and x % 8 == 0 for x in head_dims)
    padding = _padded(extents, 128, 128, 64) / _padded(extents, 64, 64, 16)
    is_filled = max(head_dims) > 32 or (padding < _MOST_PADDING and not is_batch_invariant)
    if card.has_wgmma and fits_wgmma and is_filled:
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
