"""Attention for a few queries, in splits of the keys. See templates/attention/split_kv.cuh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphc.card import Card
from graphc.codegen import spelling
from graphc.codegen.buffers import Buffers
from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.kernels.attention.ops import MergeSplits, SplitAttention
from graphc.kernels.attention.readers import ARRAY_AXES, SCORE_AXES, operand_reader
from graphc.kernels.attention.tiles import AttentionTile
from graphc.kernels.config import THREADS, KernelConfig, ceil_div, power_of_two_above
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.layouts import VECTOR_BYTES, find_strides
from graphc.ops import reduce
from graphc.ops.attention import (
    BIAS,
    KEY,
    LENGTHS,
    QUERY,
    SELECT,
    VALUE,
    Attention,
    is_void,
    lse_and_residual,
    shifted_exponentials,
)
from graphc.ops.core import Value
from graphc.ops.movement import reshape
from graphc.ops.passing import where

SPLIT_KEYS = 128  # in a split: usually, and under batch invariance always
_NARROW_HEAD_BYTES = 128  # beyond which a warp takes so long that idle multiprocessors should help
MOST_ROWS = 64  # of a tile
_MOST_SPLITS = 64
_HEADER = "attention/split_kv.cuh"


def in_splits(
    op: Attention, operands: Sequence[Value], tile: AttentionTile, card: Card, is_invariant: bool
) -> list[Value]:
    """Build the forward results, with the arithmetic of the `tile` that many queries would get."""
    q, k, v, bias, lengths = operands[: LENGTHS + 1]
    graph, keys = q.graph, k.type.extents[2]
    if op.is_causal:
        columns, rows = (graph.arange(x.shape[2], dtype=dtypes.INT32) for x in (k, q))
        bias = where(columns <= rows[:, None], bias, -np.inf)
    q, bias, select = (
        reshape(x, (*k.shape[:2], -1, x.shape[3])) for x in (q, bias, operands[SELECT])
    )
    is_strided = all(x.type.extents[3] % 8 == 0 and find_strides(graph.dag, x.node) for x in (k, v))
    copies_async = is_strided and q.dtype in dtypes.HALVES and card.capability >= 80
    # Otherwise the tiles pass through registers, which takes more threads than few rows give.
    block_m = max(power_of_two_above(q.type.extents[2]), 16) if copies_async else MOST_ROWS
    tile = replace(tile, block_m=min(block_m, tile.block_m, MOST_ROWS), own_stages=1, stages=2)
    tile = replace(tile, engine=Engine.MMA) if tile.engine is Engine.WGMMA else tile
    split_keys = SPLIT_KEYS
    if not is_invariant:
        is_idle = math.prod(k.type.extents[:3]) <= SPLIT_KEYS * card.multiprocessors
        if is_idle and tile.head_dim * tile.itemsize > _NARROW_HEAD_BYTES:
            split_keys, tile = (
                SPLIT_KEYS // 2,
                replace(tile, block_n=min(tile.block_n, SPLIT_KEYS // 2)),
            )
        split_keys *= ceil_div(keys, _MOST_SPLITS * split_keys)
    each = SplitAttention(op.scale, op.masked_rows, tile, split_keys, copies_async)
    splits = graph.apply(each, q, k, v, bias, lengths, select)
    output = graph.apply(MergeSplits(q.dtype, op.masked_rows), splits)
    peak, factors = shifted_exponentials(splits[..., -2])
    total = reduce.sum(factors * splits[..., -1], -1, keepdims=True)
    statistics = lse_and_residual(peak, total, is_void(total, op.masked_rows))
    shape = operands[QUERY].shape[:3]
    return [reshape(output, (*shape, v.shape[3])), *(reshape(x, shape) for x in statistics)]


@dataclass(frozen=True)
class SplitKvConfig(KernelConfig):
    template, header, expansion = "attention/split_kv.cu.j2", _HEADER, 8

    op: SplitAttention
    dtype: DType
    query: tuple[int, ...]
    value: tuple[int, ...]

    @staticmethod
    def of(fusion: Fusion) -> SplitKvConfig:
        op, operands = fusion.leader, fusion.dag.operands(fusion.group.leader)
        assert isinstance(op, SplitAttention)
        q, v = (fusion.dag[operands[slot]].type for slot in (QUERY, VALUE))
        return SplitKvConfig(op, q.dtype, q.extents, v.extents)

    @property
    def splits(self) -> int:
        return ceil_div(self.value[2], self.op.split_keys)

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.query[2], self.op.tile.block_m)

    @property
    def tiles(self) -> int:
        return self.query[0] * self.query[1] * self.row_tiles * self.splits

    @property
    def threads(self) -> int:
        return 2 * self.op.tile.block_m

    @property
    def resident_blocks(self) -> int:
        return 1

    @property
    def shared_bytes(self) -> int:
        return self.op.tile.shared_bytes

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        operands, strided = fusion.dag.operands(fusion.group.leader), {}
        arrays = {"query": operands[QUERY], "key": operands[KEY], "value": operands[VALUE]}
        for name in ("key", "value") if self.op.copies_async else ():
            found = find_strides(fusion.dag, arrays.pop(name))
            assert found is not None, "`in_splits` has seen to that"
            source, offset, strides = found
            strided[name] = buffers[source] + f" + {offset}" * bool(offset), strides[:3]
        widest = VECTOR_BYTES // self.dtype.itemsize
        return {
            "arrays": {
                name: operand_reader(fusion, buffers, x, ARRAY_AXES, widest)
                for name, x in arrays.items()
            },
            "strided": strided,
            "bias": operand_reader(fusion, buffers, operands[BIAS], SCORE_AXES, 2),
            "select": operand_reader(fusion, buffers, operands[-1], SCORE_AXES, 2),
            "length": operand_reader(fusion, buffers, operands[LENGTHS], ("batch",)),
            "scale": spelling.literal(self.op.scale, self.dtype).code,
            "result": buffers[fusion.group.leader],
        }

    def __str__(self) -> str:
        batch, heads, rows, size = self.query
        return (
            f"attention, {batch} x {heads} heads of {size}, {rows} rows and {self.value[2]} keys,"
            f" by {self.op.tile.engine.value} in splits of {self.op.split_keys} keys"
        )


@dataclass(frozen=True)
class MergeSplitsConfig(KernelConfig):
    """A thread for each element of the output."""

    template, header = "attention/merge.cu.j2", _HEADER

    dtype: DType
    masked_rows: str
    rows: int
    splits: int
    size: int

    @staticmethod
    def of(fusion: Fusion) -> MergeSplitsConfig:
        op, (source,) = fusion.leader, fusion.dag.operands(fusion.group.leader)
        assert isinstance(op, MergeSplits)
        batch, heads, rows, splits, pitch = fusion.dag[source].type.extents
        return MergeSplitsConfig(op.dtype, op.masked_rows, batch * heads * rows, splits, pitch - 2)

    @property
    def resident_blocks(self) -> int:
        return 2

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows * self.size, THREADS)

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        (source,) = fusion.dag.operands(result := fusion.group.leader)
        return {"partials": buffers[source], "result": buffers[result]}

    def __str__(self) -> str:
        return f"merge of attention's {self.splits} splits, for {self.rows} rows of {self.size}"
