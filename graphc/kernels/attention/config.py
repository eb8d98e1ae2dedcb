"""Attention and its gradients. templates/attention/attention.cuh has the algorithms."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from graphc.artifact import TensorMap
from graphc.card import Card
from graphc.codegen import spelling
from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import FusionTracer, VectorLoop, reader_of, vector_index
from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.index import Index
from graphc.ir.scalar import loads_in
from graphc.kernels.attention.bits import UnpackBits
from graphc.kernels.attention.ops import TIME_MAJOR, FlashAttention
from graphc.kernels.attention.readers import ARRAY_AXES, SCORE_AXES, operand_reader
from graphc.kernels.attention.tiles import AttentionTile
from graphc.kernels.config import WARP, KernelConfig, ceil_div, dividing
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.layouts import VECTOR_BYTES, find_strides
from graphc.ops import attention as slots
from graphc.ops.attention import DBIAS, DKV, FORWARD

_ARRAYS = {"query": slots.QUERY, "grad": slots.GRAD, "key": slots.KEY, "value": slots.VALUE}
_STATISTICS = {"lse": slots.LSE, "residual": slots.RESIDUAL, "delta": slots.DELTA}
_DRAWS = 4  # that one block of Philox gives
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

    op: FlashAttention
    dtype: DType
    query: tuple[int, ...]
    value: tuple[int, ...]
    maps: tuple[TensorMap, ...]
    multiprocessors: int
    has_dropout: bool

    @staticmethod
    def of(fusion: Fusion, card: Card) -> AttentionConfig:
        op = fusion.leader
        assert isinstance(op, FlashAttention)
        operands = fusion.dag.operands(fusion.group.leader)
        q, v = (fusion.dag[operands[slot]].type for slot in (slots.QUERY, slots.VALUE))
        arrays = _ARRAYS.items() if op.tile.engine is Engine.WGMMA else ()
        maps = tuple(
            _tensor_map(fusion, name, operands[slot]) for name, slot in arrays if op.rereads(slot)
        )
        drops = fusion.dag[operands[slots.KEEP]].op.uniform_value is not True
        return AttentionConfig(op, q.dtype, q.extents, v.extents, maps, card.multiprocessors, drops)

    @property
    def tile(self) -> AttentionTile:
        return self.op.tile

    @property
    def headers(self) -> list[str]:
        names = "attention", "wgmma" if self.maps else "block", *["dropout"] * self.has_dropout
        return [f"attention/{name}.cuh" for name in names]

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
        return self.op.results == DKV

    @property
    def pairs(self) -> bool:
        """Whether a block takes a long and a short share together, to balance a causal mask."""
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
        dag, operands = fusion.dag, fusion.dag.operands(fusion.group.leader)

        def reader(slot: int, names: tuple[str, ...], widest: int = 1) -> VectorLoop:
            return operand_reader(fusion, buffers, operands[slot], names, widest)

        arrays = {name: slot for name, slot in _ARRAYS.items() if self.op.rereads(slot)}
        widest = VECTOR_BYTES // self.dtype.itemsize
        statistics = _STATISTICS if "grad" in arrays else {}
        written = dict(_result(fusion, buffers, node) for node in fusion.writes)
        masks = [dag[operands[slot]].op.uniform_value for slot in (slots.BIAS, slots.SELECT)]
        is_unbiased, pairs = (
            masks == [0, True] and not self.op.split_keys,
            1 if self.owns_keys else 2,
        )
        return {
            "arrays": {}
            if self.maps
            else {name: reader(x, ARRAY_AXES, widest) for name, x in arrays.items()},
            "statistics": {
                name: reader(x, ARRAY_AXES[:3], 1 + self.owns_keys)
                for name, x in statistics.items()
            },
            "bias": reader(slots.BIAS, SCORE_AXES, pairs),
            "select": reader(slots.SELECT, SCORE_AXES, pairs),
            "keep": self.has_dropout and _flat_reader(fusion, buffers, operands[slots.KEEP]),
            "is_packed": isinstance(dag[operands[slots.KEEP]].op, UnpackBits),
            "gain": reader(slots.GAIN, ("batch",)),
            "length": reader(slots.LENGTHS, ("batch",)),
            "scale": spelling.literal(self.op.scale, self.dtype).code,
            "folds_scale": is_unbiased and self.op.scale > 0 and self.dtype in dtypes.HALVES,
            "results": {
                name.replace("normalizer", "lse"): written.get(name) for name in self.op.results
            },
        }

    def __str__(self) -> str:
        batch, heads, queries, size = self.query
        what = "attention" if self.op.results == FORWARD else "attention's gradient"
        what += " with dropout" * self.has_dropout
        return (
            f"{'causal ' * self.op.is_causal}{what}, {batch} x {heads} heads of {size},"
            f" {queries} queries and {self.value[2]} keys, by {self.tile.engine.value}"
            f" in tiles of {self.tile.block_m} {'keys' if self.owns_keys else 'queries'}"
        )


def _flat_reader(fusion: Fusion, buffers: Buffers, node: int) -> VectorLoop:
    """Read a mask or its words by offsets. The last vector may overhang, unless it is in memory."""
    if isinstance(fusion.dag[node].op, UnpackBits):
        (words,) = fusion.dag.operands(node)
        at = Index.variable("at", fusion.dag[words].type.count)
        return reader_of(fusion, buffers, words, at, 1, "at")
    count = fusion.dag[node].type.count
    loads = loads_in(FusionTracer(fusion).read_at(node, Index.variable("at", count)))
    width = dividing(_DRAWS, count) if any(load.variables for load in loads) else _DRAWS
    return reader_of(fusion, buffers, node, vector_index("at", count, width), width, "at")


def _tensor_map(fusion: Fusion, name: str, node: int) -> TensorMap:
    found = find_strides(fusion.dag, node)
    assert found is not None, "`AttentionFamily.lower` stores an operand that TMA cannot load"
    (source, offset, strides), type_ = found, fusion.dag[node].type
    outer = tuple(stride or VECTOR_BYTES for stride in strides[-2::-1])  # an axis of 1 has none
    read = fusion.reads.index(source)
    return TensorMap(f"{name}_map", read, type_.dtype.name, offset, type_.extents[::-1], outer)


def _result(fusion: Fusion, buffers: Buffers, node: int) -> tuple[str, AttentionOutput]:
    op = fusion.leader
    assert isinstance(op, FlashAttention)
    number, type_ = fusion.dag[node].op.attributes["number"], fusion.dag[node].type
    order = TIME_MAJOR if op.time_major[number] else range(len(type_.shape))
    extents = tuple(type_.extents[axis] for axis in order)
    strides = tuple(math.prod(type_.extents[axis + 1 :]) for axis in order)
    widest = 2 if op.results == DBIAS else VECTOR_BYTES // type_.dtype.itemsize
    width = dividing(widest, extents[3]) if extents[3:] else 1
    return op.results[number], AttentionOutput(buffers[node], extents, strides, width)
