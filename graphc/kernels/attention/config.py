"""Attention and its gradients. templates/attention/attention.cuh has the algorithms."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from graphc.artifact import TensorMap
from graphc.card import Card
from graphc.codegen import spelling
from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import VectorLoop, reader_of, vector_index
from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.index import Index, flatten
from graphc.kernels.attention.lowering import AttentionTile, attention_tile
from graphc.kernels.config import WARP, KernelConfig, ceil_div, dividing
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.layouts import VECTOR_BYTES, find_strides
from graphc.ops import attention as slots
from graphc.ops.attention import KERNELS, Attention
from graphc.ops.creation import Full

_ARRAYS = {"query": slots.QUERY, "grad": slots.GRAD, "key": slots.KEY, "value": slots.VALUE}
_STATISTICS = {"lse": slots.LSE, "residual": slots.RESIDUAL, "delta": slots.DELTA}
_AXES = "batch", "head", "time", "at"
_PRODUCERS = 128  # threads


@dataclass(frozen=True)
class AttentionOutput:
    pointer: str
    extents: tuple[int, ...]  # batch, heads, time, and perhaps size
    strides: tuple[int, ...]
    width: int


@dataclass(frozen=True)
class AttentionConfig(KernelConfig):
    template = "attention/attention.cu.j2"
    expansion = 8

    op: Attention
    tile: AttentionTile
    dtype: DType
    query: tuple[int, ...]
    value: tuple[int, ...]
    maps: tuple[TensorMap, ...]
    multiprocessors: int

    @staticmethod
    def choose(fusion: Fusion, op: Attention, card: Card) -> AttentionConfig:
        operands = fusion.dag.operands(fusion.group.members[0])
        q, v = (fusion.dag[operands[slot]].type for slot in (slots.QUERY, slots.VALUE))
        arrays = {name: operands[slot] for name, slot in _ARRAYS.items() if slot < len(operands)}
        maps = [x for name, node in arrays.items() if (x := _tensor_map(fusion, name, node))]
        tile = attention_tile(op, q, v, card, card.has_wgmma and len(maps) == len(arrays))
        assert tile is not None, "lower_attention expands what no tile fits"
        used = tuple(maps) if tile.engine is Engine.WGMMA else ()
        return AttentionConfig(op, tile, q.dtype, q.extents, v.extents, used, card.multiprocessors)

    @property
    def headers(self) -> list[str]:
        return [
            "attention/attention.cuh",
            "attention/wgmma.cuh" if self.maps else "attention/block.cuh",
        ]

    @property
    def tensor_maps(self) -> list[TensorMap]:
        return list(self.maps)

    @property
    def threads(self) -> int:
        return self.tile.block_m // 16 * WARP + _PRODUCERS * bool(self.maps)

    @property
    def resident_blocks(self) -> int:
        return 1

    @property
    def shared_bytes(self) -> int:
        return self.tile.shared_bytes

    @property
    def owns_keys(self) -> bool:
        return self.op.siblings == KERNELS[2]

    @property
    def pairs(self) -> bool:
        """Under a causal mask, a long share and a short one take as long as any other two."""
        return (
            bool(self.maps) and self.op.is_causal and math.prod(self._shares) > self.multiprocessors
        )

    @property
    def tiles(self) -> int:
        heads, along = self._shares
        count = heads * ceil_div(along, 1 + self.pairs)
        return min(count, self.multiprocessors) if self.maps else count

    @property
    def _shares(self) -> tuple[int, int]:
        batch, heads, time, _ = self.value if self.owns_keys else self.query
        return batch * heads, ceil_div(time, self.tile.block_m)

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        dag, operands = fusion.dag, fusion.dag.operands(fusion.group.members[0])

        def reader(slot: int, names: tuple[str, ...], widest: int = 1) -> VectorLoop:
            extents = dag[operands[slot]].type.extents
            width = dividing(widest, extents[-1])
            position = (
                *map(Index.variable, names, extents[:-1]),
                vector_index(names[-1], extents[-1], width),
            )
            return reader_of(
                fusion, buffers, operands[slot], flatten(position, extents), width, *names
            )

        arrays = {name: slot for name, slot in _ARRAYS.items() if slot < len(operands)}
        widest = VECTOR_BYTES // self.dtype.itemsize
        statistics = _STATISTICS if "grad" in arrays else {}
        bias = dag[operands[slots.BIAS]].op
        written = dict(_result(fusion, buffers, node) for node in fusion.writes)
        is_unbiased = isinstance(bias, Full) and bias.fill_value == 0
        return {
            "arrays": {}
            if self.maps
            else {name: reader(x, _AXES, widest) for name, x in arrays.items()},
            "statistics": {
                name: reader(x, _AXES[:3], 1 + self.owns_keys) for name, x in statistics.items()
            },
            "bias": reader(slots.BIAS, ("batch", "head", "query", "key")),
            "length": reader(slots.LENGTHS, ("batch",)),
            "scale": spelling.literal(self.op.scale, self.dtype).code,
            "folds_scale": is_unbiased and self.op.scale > 0 and self.dtype in dtypes.HALVES,
            "results": {
                name.replace("normalizer", "lse"): written.get(name) for name in self.op.siblings
            },
        }

    def __str__(self) -> str:
        batch, heads, queries, size = self.query
        what = "attention" if self.op.siblings == KERNELS[0] else "attention's gradient"
        return (
            f"{'causal ' * self.op.is_causal}{what}, {batch} x {heads} heads of {size},"
            f" {queries} queries and {self.value[2]} keys, by {self.tile.engine.value}"
            f" in tiles of {self.tile.block_m} {'keys' if self.owns_keys else 'queries'}"
        )


def _tensor_map(fusion: Fusion, name: str, node: int) -> TensorMap | None:
    if (found := find_strides(fusion.dag, node)) is None or found[0] not in fusion.reads:
        return None
    (source, offset, strides), type_ = found, fusion.dag[node].type
    outer = tuple(stride or VECTOR_BYTES for stride in strides[-2::-1])  # an axis of 1 has none
    read = fusion.reads.index(source)
    return TensorMap(f"{name}_map", read, type_.dtype.name, offset, type_.extents[::-1], outer)


def _result(fusion: Fusion, buffers: Buffers, node: int) -> tuple[str, AttentionOutput]:
    op, type_ = fusion.dag[node].op, fusion.dag[node].type
    assert isinstance(op, Attention)
    order = [0, 2, 1, 3] if op.is_time_major else range(len(type_.shape))
    extents = tuple(type_.extents[axis] for axis in order)
    strides = tuple(math.prod(type_.extents[axis + 1 :]) for axis in order)
    width = dividing(VECTOR_BYTES // type_.dtype.itemsize, extents[3]) if extents[3:] else 1
    return op.gives, AttentionOutput(buffers[node], extents, strides, width)
