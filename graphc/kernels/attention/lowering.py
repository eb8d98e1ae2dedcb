"""Choosing how attention runs, and preparing its operands for that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphc.card import Card
from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ir.types import TensorType
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.gemm.tiles import STRIP_BYTES
from graphc.kernels.layouts import VECTOR_BYTES, find_strides
from graphc.ops.attention import KERNELS, KEY, QUERY, STATISTICS, VALUE, Attention
from graphc.ops.builder import Builder
from graphc.ops.collective import here
from graphc.ops.movement import swapaxes
from graphc.ops.value import Value
from graphc.passes.simplify import simplify

_FEWEST_QUERIES = 5  # fewer would leave nearly all of a tile empty, and their scores are few
_LARGEST_SIZE = 256  # of a head, whose sums must fit the registers
_BARRIER_BYTES = 256


@dataclass(frozen=True)
class AttentionTile:
    """A block owns `rows` of the queries, or of the keys, and takes a `step` of the others."""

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
        lines = self.own_stages * self.owned * self.block_m + self.stages * self.block_n
        strips = self.block_m // 16 * STRIP_BYTES
        if self.engine is Engine.WGMMA:
            return lines * self.head_dim * self.itemsize + strips + _BARRIER_BYTES
        return max(lines * (self.head_dim * self.itemsize + VECTOR_BYTES), strips)


def attention_tile(
    op: Attention, q: TensorType, v: TensorType, card: Card, may_use_wgmma: bool
) -> AttentionTile | None:
    sizes, is_half = (q.extents[3], v.extents[3]), q.dtype in dtypes.HALVES
    common = q.dtype.itemsize, 1 if op.siblings == KERNELS[0] else 2
    if may_use_wgmma and is_half and max(sizes) <= 128 and not any(size % 8 for size in sizes):
        step, size = 64 if op.siblings == KERNELS[2] else 128, -(-max(sizes) // 64) * 64
        rings = ((own, slots) for own in (2, 1) for slots in (8, 6, 5, 4))
        tiles = [AttentionTile(Engine.WGMMA, 128, step, size, *common, *x) for x in rings]
    else:
        size = -(-max(sizes) // 16) * 16
        engine = Engine.MMA if is_half and card.mma_rate(q.dtype) else Engine.FMA
        step = 64 if engine is Engine.MMA and size <= 64 else 32
        shapes = (64, step), (32, 16), (16, 8 if engine is Engine.FMA else 16)
        tiles = [AttentionTile(engine, *x, size, *common) for x in shapes if size <= _LARGEST_SIZE]
    return next((tile for tile in tiles if tile.shared_bytes <= card.shared_bytes), None)


def lower_attention(computation: Computation, card: Card, has_wgmma: bool) -> Computation:
    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if not isinstance(op, Attention) or op.is_time_major:
            return None
        q, v = operands[QUERY], operands[VALUE]
        tile = attention_tile(op, q.type, v.type, card, has_wgmma)
        if tile is None or q.type.extents[2] < _FEWEST_QUERIES or q.size == 0:
            return op.expanded(*operands)
        # A result lies like its operand, which is how the layers around it will want it.
        like = operands[{"key": KEY, "value": VALUE}.get(op.gives, QUERY)]
        found = find_strides(graph.dag, like.node)
        is_turned = (
            op.gives not in STATISTICS and found is not None and 0 < found[2][1] < found[2][2]
        )
        if tile.engine is Engine.WGMMA:
            operands = [
                here(x) if op.rereads(slot) and not find_strides(graph.dag, x.node) else x
                for slot, x in enumerate(operands)
            ]
        result = graph.apply(replace(op, is_time_major=is_turned), *operands)
        return swapaxes(result, 1, 2) if is_turned else result

    return simplify(computation, rule) if computation.has(Attention) else computation
