"""Matrix products on tensor cores: by warps from sm_80 on, and by warpgroups on Hopper."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from graphc.card import Card
from graphc.ir.index import Index
from graphc.kernels.buffers import Buffers
from graphc.kernels.layout import THREADS, WARP, TensorMap, dividing
from graphc.kernels.product import (
    ProductLayout,
    matrix_of,
    operands_of,
    overlap_of,
    streamed_by_epilogue,
)
from graphc.kernels.writer import PartTracer, Writer
from graphc.passes.operands import VECTOR_BYTES, Gathered, Strided, find_lines, sole_load
from graphc.passes.part import Part
from graphc.passes.tiles import LINE_BYTES, STRIP_BYTES, Product, WarpgroupTile, WarpTile

_Tile = TypeVar("_Tile", WarpTile, WarpgroupTile)
_WARPGROUP = 128  # threads, which compute 64 rows


@dataclass(frozen=True)
class Operand:
    """One plane of a or b."""

    side: str
    plane: int
    read: int  # its buffer's position among those that the part reads
    extent: int  # its size across k
    lies: Strided | Gathered

    @property
    def name(self) -> str:
        return self.side + "_low" * self.plane

    @property
    def is_gathered(self) -> bool:
        return isinstance(self.lies, Gathered)


def _operands(part: Part) -> Iterator[Operand]:
    product = Product.of(part)
    for number, node in enumerate(operands_of(part)):
        plane, slot = divmod(number, 2)
        found = find_lines(part.dag, node, slot)
        assert found is not None, "choose_engines prepares every operand"
        read, extent = part.reads.index(found[0]), (product.m, product.n)[slot]
        yield Operand("ab"[slot], plane, read, extent, found[1])


def straddling(part: Part) -> tuple[bool, bool]:
    """For a and b, whether the lines that the copy engine fetches cross those of L2."""
    line = LINE_BYTES // Product.of(part).dtype.itemsize
    both = (each.lies for each in itertools.islice(_operands(part), 2))
    a, b = (isinstance(x, Strided) and bool(x.pitch % line and line % x.pitch) for x in both)
    return a, b


@dataclass(frozen=True)
class _TensorCoreLayout(ProductLayout[_Tile]):
    operands: tuple[Operand, ...]
    stages: int
    multiprocessors: int

    @classmethod
    def of(cls, part: Part, tile: _Tile, card: Card) -> Self:
        product = Product.of(part)
        stages = tile.stages(product, card)
        return cls(product, tile, tuple(_operands(part)), stages, card.multiprocessors)

    @property
    def resident_blocks(self) -> int:
        return 1

    def code(self, part: Part, buffers: Buffers) -> dict[str, Any]:
        width = dividing(VECTOR_BYTES // self.product.result.itemsize, self.product.n)
        pointers = [buffers[node] for node in part.reads]
        pairs = zip(self.operands, operands_of(part), strict=True)
        gathers = {x: self._gather(part, buffers, x, node) for x, node in pairs if x.is_gathered}
        epilogue = self.epilogue(part, buffers, width)
        expected = [buffers[node] for node in streamed_by_epilogue(part)]
        return {
            "epilogue": epilogue,
            "overlap": overlap_of(part, width, most=4),
            "pointers": pointers,
            "gathers": gathers,
            "expected": expected,
        }

    def _gather(self, part: Part, buffers: Buffers, operand: Operand, node: int) -> tuple[str, ...]:
        """The address of the vector at `line` and `k`, and the conditions for there being one."""
        product: Product = self.product
        unit = VECTOR_BYTES // product.dtype.itemsize
        strides = (1, unit) if operand.lies.is_along_k else (unit, 1)
        line, k = map(Index.variable, ("line", "k"), (operand.extent, product.k), strides)
        position: tuple[Index, Index] = (line, k) if operand.side == "a" else (k, line)
        tracer = PartTracer(part)
        load = sole_load(tracer.read(node, (*matrix_of(part, node, product.pieces), *position)))
        assert load is not None
        return Writer(part, tracer, buffers, []).sweep(1).locate(load)


class WarpLayout(_TensorCoreLayout[WarpTile]):
    template, header = "warp_product.cu.j2", "warp_product.cuh"

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.tile.stage_bytes(self.product), THREADS // WARP * STRIP_BYTES)


class WarpgroupLayout(_TensorCoreLayout[WarpgroupTile]):
    """Persistent: there is at most one block for each multiprocessor, and it takes many tiles."""

    template, header = "warpgroup_product.cu.j2", "warpgroup_product.cuh"

    @property
    def threads(self) -> int:
        return (self.tile.rows // 64 + 1) * _WARPGROUP

    @property
    def cluster(self) -> int:
        return self.tile.cluster

    @property
    def all_tiles(self) -> int:
        return self.tile.count(self.product)

    @property
    def tiles(self) -> int:
        return min(self.all_tiles, self.multiprocessors // self.cluster * self.cluster)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.tile.stage_bytes(self.product) + self.tile.spare_bytes

    @property
    def tensor_maps(self) -> list[TensorMap]:
        product, maps = self.product, []
        for each in self.operands:
            if not isinstance(lies := each.lies, Strided):
                continue
            length, lines = (product.k, each.extent)[:: 1 if lies.is_along_k else -1]
            extents = length, lines, product.batch if lies.batch_stride else 1
            strides = lies.pitch, lies.batch_stride or lies.pitch
            maps.append(
                TensorMap(
                    f"{each.name}_map", each.read, product.dtype, lies.offset, extents, strides
                )
            )
        return maps
