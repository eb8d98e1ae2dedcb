"""GEMMs of many rows and a small b, which stays in shared memory. See templates/gemm/tall.cuh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.card import Card
from graphc.codegen.buffers import Buffers
from graphc.fusion.fusion import Fusion
from graphc.kernels.config import ceil_div, dividing
from graphc.kernels.gemm.config import GemmConfig, loader_along, operands_of
from graphc.kernels.gemm.problem import GemmProblem
from graphc.kernels.gemm.tiles import TallTile


@dataclass(frozen=True)
class TallConfig(GemmConfig[TallTile]):
    """No more blocks than are resident at once, so that each stages b only once."""

    template, header = "gemm/tall.cu.j2", "gemm/tall.cuh"
    blocks_per_multiprocessor: int
    multiprocessors: int

    @staticmethod
    def of(fusion: Fusion, tile: TallTile, card: Card) -> TallConfig:
        problem = GemmProblem.of(fusion)
        return TallConfig(problem, tile, tile.resident_blocks(problem, card), card.multiprocessors)

    @property
    def resident_blocks(self) -> int:
        return self.blocks_per_multiprocessor

    @property
    def shared_bytes(self) -> int:
        return self.tile.shared_bytes(self.problem)

    @property
    def tiles(self) -> int:
        rounds = ceil_div(self.tiles_m, self.resident_blocks * self.multiprocessors)
        return ceil_div(self.tiles_m, rounds)

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        width = dividing(self.tile.depth // 4, self.problem.k)
        a, b = (
            loader_along(fusion, buffers, node, slot, "k", width)
            for slot, node in enumerate(operands_of(fusion))
        )
        epilogue = self.epilogue(fusion, buffers, dividing(self.tile.block_n // 4, self.problem.n))
        return {"a": a, "b": b, "epilogue": epilogue}
