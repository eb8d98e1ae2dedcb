"""GEMMs on the FMA units, for any shape, type and card."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.card import Card
from graphc.codegen.buffers import Buffers
from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.kernels.config import THREADS, dividing
from graphc.kernels.gemm.config import VECTOR, GemmConfig, loader_of, operands_of
from graphc.kernels.gemm.problem import GemmProblem
from graphc.kernels.gemm.tiles import FmaTile
from graphc.kernels.layouts import StridedLayout, operand_layout

_LONGEST_RUN = 1024  # of one running float32 sum, whose relative error is then about 6e-7


@dataclass(frozen=True)
class FmaConfig(GemmConfig[FmaTile]):
    template, header = "gemm/fma.cu.j2", "gemm/fma.cuh"
    is_plain: bool  # both operands are loaded as whole vectors, at addresses that are cheap to find

    @staticmethod
    def of(fusion: Fusion, tile: FmaTile, card: Card) -> FmaConfig:
        found = (
            operand_layout(fusion.dag, node, slot) for slot, node in enumerate(operands_of(fusion))
        )
        is_plain = all(each and isinstance(each[1], StridedLayout) for each in found)
        problem = GemmProblem.of(fusion)
        is_whole = not any(size % VECTOR for size in (problem.m, problem.k, problem.n))
        return FmaConfig(problem, tile, is_plain and is_whole and problem.dtype.itemsize <= 4)

    @property
    def resident_blocks(self) -> int:
        """Two blocks hide each other's barriers, but leave a thread only 128 registers."""
        return 2 if self.is_plain else 1

    @property
    def steps_in_a_run(self) -> int:
        """The steps that blocked summation adds up on their own before it adds to the total."""
        is_blocked = self.problem.dtype == dtypes.FLOAT32
        return _LONGEST_RUN * self.tile.k_slices // self.block_k if is_blocked else self.steps

    @property
    def has_local_totals(self) -> bool:
        """Whether the registers lack room for the totals beside the sums."""
        return self.tile.thread_m * self.tile.thread_n > 16

    @property
    def shared_bytes(self) -> int:
        """Room for two stages of both panels, and later for four rows of each thread's sums."""
        tile = self.tile
        panels = 2 * self.block_k * (tile.block_m + tile.block_n + 2 * VECTOR)
        sums = THREADS * VECTOR * tile.thread_n
        return max(panels, sums) * dtypes.widened(self.problem.dtype).itemsize

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        a, b = operands_of(fusion)
        return {
            "a": loader_of(fusion, buffers, a, 0, self.problem.split_k),
            "b": loader_of(fusion, buffers, b, 1, self.problem.split_k),
            "epilogue": self.epilogue(fusion, buffers, dividing(VECTOR, self.problem.n)),
        }
