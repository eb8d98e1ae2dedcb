"""GEMMs on tensor cores: by mma.sync on any card that has them, and by wgmma on Hopper."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from graphc.artifact import TensorMap
from graphc.card import Card
from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import FusionTracer, Writer
from graphc.fusion.fusion import Fusion
from graphc.ir.index import Index
from graphc.kernels.config import THREADS, WARP, dividing
from graphc.kernels.gemm.config import (
    GemmConfig,
    matrix_of,
    operands_of,
    overlap_of,
)
from graphc.kernels.gemm.im2col import TmaWindows, tma_windows
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.gemm.problem import GemmProblem
from graphc.kernels.gemm.tiles import BLOCK_K_BYTES, STAGING_BYTES, MmaTile, WgmmaTile
from graphc.kernels.layouts import (
    VECTOR_BYTES,
    Im2colLayout,
    OperandLayout,
    StridedLayout,
    operand_layout,
    sole_load,
)

_Tile = TypeVar("_Tile", MmaTile, WgmmaTile)
_WARPGROUP = 128  # threads, which compute 64 rows


@dataclass(frozen=True)
class TensorCoreOperand:
    """One plane of a or b."""

    side: str
    plane: int
    read: int  # its buffer's position among those that the fusion reads
    extent: int  # its size across k
    layout: OperandLayout
    windows: TmaWindows | None  # if TMA loads an im2col layout

    @property
    def name(self) -> str:
        return self.side + "_low" * self.plane

    @property
    def is_gathered(self) -> bool:
        return isinstance(self.layout, Im2colLayout) and self.windows is None


def _operands(fusion: Fusion) -> Iterator[TensorCoreOperand]:
    problem = GemmProblem.of(fusion)
    for number, node in enumerate(operands_of(fusion)):
        plane, slot = divmod(number, 2)
        found = operand_layout(fusion.dag, node, slot)
        assert found is not None, "lowering prepares every operand"
        read, extent = fusion.reads.index(found[0]), (problem.m, problem.n)[slot]
        windows = tma_windows(fusion.dag, node) if problem.engine is Engine.WGMMA else None
        windows = windows if isinstance(found[1], Im2colLayout) else None
        yield TensorCoreOperand("ab"[slot], plane, read, extent, found[1], windows)


def straddling(fusion: Fusion) -> tuple[bool, bool]:
    """Say for a and b whether the rows that TMA fetches cross cache lines."""
    cache_line = BLOCK_K_BYTES // GemmProblem.of(fusion).dtype.itemsize
    both = (each.layout for each in itertools.islice(_operands(fusion), 2))
    a, b = (
        isinstance(x, StridedLayout) and bool(x.pitch % cache_line and cache_line % x.pitch)
        for x in both
    )
    return a, b


@dataclass(frozen=True)
class _TensorCoreConfig(GemmConfig[_Tile]):
    operands: tuple[TensorCoreOperand, ...]
    stages: int
    multiprocessors: int

    @classmethod
    def of(cls, fusion: Fusion, tile: _Tile, card: Card) -> Self:
        problem = GemmProblem.of(fusion)
        stages = tile.stages(problem, card)
        return cls(problem, tile, tuple(_operands(fusion)), stages, card.multiprocessors)

    @property
    def resident_blocks(self) -> int:
        return 1

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        width = dividing(VECTOR_BYTES // self.problem.result.itemsize, self.problem.n)
        pointers = [buffers[node] for node in fusion.reads]
        pairs = zip(self.operands, operands_of(fusion), strict=True)
        gathers = {x: self._gather(fusion, buffers, x, node) for x, node in pairs if x.is_gathered}
        epilogue = self.epilogue(fusion, buffers, width)
        expected = [buffers[node] for node in fusion.read_in_step]
        return {
            "epilogue": epilogue,
            "overlap": overlap_of(fusion, width, most=4),
            "pointers": pointers,
            "gathers": gathers,
            "expected": expected,
        }

    def _gather(
        self, fusion: Fusion, buffers: Buffers, operand: TensorCoreOperand, node: int
    ) -> tuple[str, ...]:
        """Spell the address of the vector at `mn` and `k`, and when there is such a vector."""
        problem: GemmProblem = self.problem
        unit = VECTOR_BYTES // problem.dtype.itemsize
        strides = (1, unit) if operand.layout.is_k_major else (unit, 1)
        mn, k = map(Index.variable, ("mn", "k"), (operand.extent, problem.k), strides)
        position: tuple[Index, Index] = (mn, k) if operand.side == "a" else (k, mn)
        tracer = FusionTracer(fusion)
        load = sole_load(tracer.read(node, (*matrix_of(fusion, node, problem.split_k), *position)))
        assert load is not None
        return Writer(fusion, tracer, buffers, []).vector_loop(1).locate(load)


class MmaConfig(_TensorCoreConfig[MmaTile]):
    template, header = "gemm/mma.cu.j2", "gemm/mma.cuh"

    @property
    def shared_bytes(self) -> int:
        return max(
            self.stages * self.tile.stage_bytes(self.problem), THREADS // WARP * STAGING_BYTES
        )


class WgmmaConfig(_TensorCoreConfig[WgmmaTile]):
    """A persistent GEMM: at most one block for each multiprocessor, which takes many tiles."""

    template, header = "gemm/wgmma.cu.j2", "gemm/wgmma.cuh"

    @property
    def threads(self) -> int:
        return (self.tile.block_m // 64 + 1) * _WARPGROUP

    @property
    def cluster(self) -> int:
        return self.tile.cluster

    @property
    def all_tiles(self) -> int:
        return self.tile.count(self.problem)

    @property
    def tiles(self) -> int:
        return min(self.all_tiles, self.multiprocessors // self.cluster * self.cluster)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.tile.stage_bytes(self.problem) + self.tile.spare_bytes

    @property
    def tensor_maps(self) -> list[TensorMap]:
        problem, maps = self.problem, []
        for each in self.operands:
            name, dtype = f"{each.name}_map", problem.dtype.name
            if each.windows:
                maps.append(each.windows.tensor_map(name, each.read, dtype))
            if not isinstance(layout := each.layout, StridedLayout):
                continue
            length, rows = (problem.k, each.extent)[:: 1 if layout.is_k_major else -1]
            extents = length, rows, problem.batch if layout.batch_stride else 1
            strides = layout.pitch, layout.batch_stride or layout.pitch
            maps.append(TensorMap(name, each.read, dtype, layout.offset, extents, strides))
        return maps
