"""Attention and its gradients. templates/include/attention.cuh has the algorithms."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from graphc.card import Card
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.index import Index, flatten
from graphc.kernels import spelling
from graphc.kernels.buffers import Buffers
from graphc.kernels.layout import WARP, Layout, TensorMap, ceil_div, dividing
from graphc.kernels.writer import Sweep, reader_of, vector_index
from graphc.ops import attention as slots
from graphc.ops.attention import KERNELS, Attention
from graphc.ops.creation import Full
from graphc.ops.tiled import Engine
from graphc.passes.attention import AttentionTile, attention_tile
from graphc.passes.operands import VECTOR_BYTES, find_strides
from graphc.passes.part import Part

_ARRAYS = {"query": slots.QUERY, "grad": slots.GRAD, "key": slots.KEY, "value": slots.VALUE}
_STATISTICS = {"normalizer": slots.NORMALIZER, "residual": slots.RESIDUAL, "delta": slots.DELTA}
_AXES = "batch", "head", "time", "at"
_PRODUCERS = 128  # threads


@dataclass(frozen=True)
class Result:
    pointer: str
    extents: tuple[int, ...]  # batch, heads, time, and perhaps size
    strides: tuple[int, ...]
    width: int


@dataclass(frozen=True)
class AttentionLayout(Layout):
    template = "attention.cu.j2"
    expansion = 8

    op: Attention
    tile: AttentionTile
    dtype: DType
    query: tuple[int, ...]
    value: tuple[int, ...]
    maps: tuple[TensorMap, ...]
    multiprocessors: int

    @staticmethod
    def choose(part: Part, op: Attention, card: Card) -> AttentionLayout:
        operands = part.dag.operands(part.group.members[0])
        q, v = (part.dag[operands[slot]].type for slot in (slots.QUERY, slots.VALUE))
        arrays = {name: operands[slot] for name, slot in _ARRAYS.items() if slot < len(operands)}
        maps = [x for name, node in arrays.items() if (x := _tensor_map(part, name, node))]
        tile = attention_tile(op, q, v, card, card.has_wgmma and len(maps) == len(arrays))
        assert tile is not None, "lower_attention expands what no tile fits"
        used = tuple(maps) if tile.engine is Engine.WARPGROUP else ()
        return AttentionLayout(op, tile, q.dtype, q.extents, v.extents, used, card.multiprocessors)

    @property
    def headers(self) -> list[str]:
        return ["attention.cuh", "warpgroup_attention.cuh" if self.maps else "block_attention.cuh"]

    @property
    def tensor_maps(self) -> list[TensorMap]:
        return list(self.maps)

    @property
    def threads(self) -> int:
        return self.tile.rows // 16 * WARP + _PRODUCERS * bool(self.maps)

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
        return batch * heads, ceil_div(time, self.tile.rows)

    def code(self, part: Part, buffers: Buffers) -> dict[str, Any]:
        dag, operands = part.dag, part.dag.operands(part.group.members[0])

        def reader(slot: int, names: tuple[str, ...], widest: int = 1) -> Sweep:
            extents = dag[operands[slot]].type.extents
            width = dividing(widest, extents[-1])
            position = (
                *map(Index.variable, names, extents[:-1]),
                vector_index(names[-1], extents[-1], width),
            )
            return reader_of(
                part, buffers, operands[slot], flatten(position, extents), width, *names
            )

        arrays = {name: slot for name, slot in _ARRAYS.items() if slot < len(operands)}
        widest = VECTOR_BYTES // self.dtype.itemsize
        statistics = _STATISTICS if "grad" in arrays else {}
        bias = dag[operands[slots.BIAS]].op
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
            "results": dict(_result(part, buffers, node) for node in part.writes),
        }

    def __str__(self) -> str:
        batch, heads, queries, size = self.query
        what = "attention" if self.op.siblings == KERNELS[0] else "attention's gradient"
        return (
            f"{'causal ' * self.op.is_causal}{what}, {batch} x {heads} heads of {size},"
            f" {queries} queries and {self.value[2]} keys, by {self.tile.engine.value}"
            f" in tiles of {self.tile.rows} {'keys' if self.owns_keys else 'queries'}"
        )


def _tensor_map(part: Part, name: str, node: int) -> TensorMap | None:
    if (found := find_strides(part.dag, node)) is None or found[0] not in part.reads:
        return None
    (source, offset, strides), type_ = found, part.dag[node].type
    outer = tuple(stride or VECTOR_BYTES for stride in strides[-2::-1])  # an axis of 1 has none
    read = part.reads.index(source)
    return TensorMap(f"{name}_map", read, type_.dtype, offset, type_.extents[::-1], outer)


def _result(part: Part, buffers: Buffers, node: int) -> tuple[str, Result]:
    op, type_ = part.dag[node].op, part.dag[node].type
    assert isinstance(op, Attention)
    order = [0, 2, 1, 3] if op.is_time_major else range(len(type_.shape))
    extents = tuple(type_.extents[axis] for axis in order)
    strides = tuple(math.prod(type_.extents[axis + 1 :]) for axis in order)
    width = dividing(VECTOR_BYTES // type_.dtype.itemsize, extents[3]) if extents[3:] else 1
    return op.gives, Result(buffers[node], extents, strides, width)
