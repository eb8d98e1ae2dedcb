"""The tiles that each engine offers, and a model of the cycles that a GEMM takes with each.

`python -m benchmarks.tiles` sets the model beside measured times.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphc.card import LOAD_CYCLES, Card
from graphc.ir import dtypes
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.gemm.problem import GemmProblem

BLOCK_K_BYTES = 128  # in one stage of a tensor-core pipeline: a cache line, and TMA's swizzle
STAGING_BYTES = 16 * 256  # in which a warp hands its sums to the epilogue
_WGMMA_EFFICIENCY = 0.928  # the part of the tensor cores' peak that it reaches
_TMA_CYCLES = {False: 2, True: 3.3}  # for one row of a stage, by whether it straddles
_OF_OVERHANGING_BOXES = 3.5  # times those cycles
_BOX_CYCLES = 600  # for four warps to load, split and store 64 x 32 elements
_WORTH_COMPILING = 4000  # cycles that a short direct wgmma must save, as nvcc takes twice as long
_LIVE_SHARES = 0.3, 0.5, 0.7, 0.9, 1  # of a dynamic size's bound, which calls are taken to have


@dataclass(frozen=True)
class Tile(ABC):
    """A block's share of a GEMM."""

    block_m: int
    block_n: int

    def block_k(self, problem: GemmProblem) -> int:
        """Return the share of k that one step of the mainloop takes."""
        return BLOCK_K_BYTES // problem.dtype.itemsize

    def steps(self, problem: GemmProblem) -> int:
        return math.ceil(problem.k_per_split / self.block_k(problem))

    def tiles_m(self, problem: GemmProblem) -> int:
        return math.ceil(problem.m / self.block_m)

    def count(self, problem: GemmProblem) -> int:
        across = math.ceil(problem.n / self.block_n)
        return problem.batch * problem.split_k * self.tiles_m(problem) * across

    def cycles(self, problem: GemmProblem, card: Card) -> float:
        waves = math.ceil(self.count(problem) / card.multiprocessors)
        elements = problem.batch * problem.planes * problem.k * (problem.m + problem.n)
        reading = elements * problem.dtype.itemsize / (card.memory_rate * card.multiprocessors)
        # The small second term makes a difference between tiles that memory bounds alike.
        computing = self.startup + waves * self.own_cycles(problem, card)
        return max(computing, reading + self.startup) + computing / 16

    @property
    def startup(self) -> int:
        return 0

    @property
    def order(self) -> object:
        """A key for the order of summation: tiles of one engine that share it give equal bits."""
        return None

    def fits(self, problem: GemmProblem, card: Card) -> bool:
        return True

    @abstractmethod
    def own_cycles(self, problem: GemmProblem, card: Card) -> float: ...

    def _tensor_step(
        self, problem: GemmProblem, card: Card, rate: float, rows: float, least: float = 0
    ) -> float:
        """Predict one step's cycles, from multiply-adds a cycle and the rows that it loads."""
        terms = self.block_m * self.block_n * self.block_k(problem) * (2 * problem.planes - 1)
        loading = problem.planes * rows * BLOCK_K_BYTES / card.architecture.l2_rate
        # Even loads that are hidden take power, which the arithmetic then lacks.
        return max(terms / rate, loading, least) + loading / 8


@dataclass(frozen=True)
class FmaTile(Tile):
    step: int
    thread_m: int
    thread_n: int

    def block_k(self, problem: GemmProblem) -> int:
        return self.step

    @property
    def k_slices(self) -> int:
        """The slices of sliced-K. A small tile needs few threads, so groups divide each step."""
        return 256 * self.thread_m * self.thread_n // (self.block_m * self.block_n)

    @property
    def order(self) -> object:
        return (self.k_slices, self.step) if self.k_slices > 1 else None

    def own_cycles(self, problem: GemmProblem, card: Card) -> float:
        rate = card.fma_rate(problem.dtype)
        loading = (self.block_m + self.block_n) / 6  # at 6 loads a cycle
        per_k = self.block_m * self.block_n / rate + loading
        return self.steps(problem) * self.step * per_k + 1000


@dataclass(frozen=True)
class MmaTile(Tile):
    warps_m: int  # of eight

    def stage_bytes(self, problem: GemmProblem) -> int:
        """Return one stage's bytes, with the padding of either major order."""
        depth, size = self.block_k(problem), problem.dtype.itemsize
        panels = ((x + 8) * depth * size + x * 32 for x in (self.block_m, self.block_n))
        return problem.planes * sum(panels)

    def stages(self, problem: GemmProblem, card: Card) -> int:
        return min(card.shared_bytes // self.stage_bytes(problem), 4)

    def fits(self, problem: GemmProblem, card: Card) -> bool:
        words = (2 * problem.planes - 1) * dtypes.widened(problem.dtype).itemsize // 4
        return self.block_m * self.block_n * words <= 128 * 256 and self.stages(problem, card) >= 2

    def own_cycles(self, problem: GemmProblem, card: Card) -> float:
        rate = card.mma_rate(problem.dtype)
        step = self._tensor_step(problem, card, rate, self.block_m + self.block_n) + 250
        return self.steps(problem) * step + 1500 + self.block_m * self.block_n / 8


@dataclass(frozen=True)
class WgmmaTile(Tile):
    cluster: int = 1  # blocks, one below the other, to which TMA multicasts b
    is_pingpong: bool = False  # two warpgroups have whole tiles, and hide each other's epilogues

    @property
    def startup(self) -> int:
        return 2500 + 800 * (self.cluster - 1)

    def tiles_m(self, problem: GemmProblem) -> int:
        return math.ceil(problem.m / (self.block_m * self.cluster)) * self.cluster

    def stage_bytes(self, problem: GemmProblem) -> int:
        return problem.planes * (self.block_m + self.loaded_n) * BLOCK_K_BYTES

    @property
    def loaded_n(self) -> int:
        """The columns of b that TMA loads, in whole boxes."""
        return math.ceil(self.block_n / 64) * 64

    @property
    def spare_bytes(self) -> int:
        """The shared memory beside the stages: each consumer warp's staging, and barriers."""
        return self.block_m // 16 * STAGING_BYTES + 256

    def stages(self, problem: GemmProblem, card: Card) -> int:
        return min((card.shared_bytes - self.spare_bytes) // self.stage_bytes(problem), 8)

    def fits(self, problem: GemmProblem, card: Card) -> bool:
        # Or the sums would not fit the registers.
        return self.block_n * problem.planes * (1 + self.is_pingpong) <= 256

    def own_cycles(self, problem: GemmProblem, card: Card) -> float:
        # A narrow tile reads shared memory as fast as that can go.
        peak = card.architecture.tensor16 * 2 / problem.dtype.itemsize
        rate = _WGMMA_EFFICIENCY * peak * self.block_n / (self.block_n + 12)
        for_a, for_b = (problem.planes * _TMA_CYCLES[each] for each in problem.straddles)
        copying = self.block_m * for_a + self.loaded_n * for_b
        # TMA is slow to fill a box beyond a narrow matrix.
        is_narrow = problem.n < 64 or (problem.k_per_split < 4 * 64 and problem.k_per_split % 64)
        copying *= _OF_OVERHANGING_BOXES if is_narrow and problem.dtype in dtypes.HALVES else 1
        rows = self.block_m + self.loaded_n / self.cluster
        step = self._tensor_step(problem, card, rate, rows, copying)
        finishing = self.block_m * self.block_n * (problem.result.itemsize + problem.streamed) / 24
        multiplying = self.steps(problem) * step
        if not self.is_pingpong:
            return multiplying + finishing + 300
        # Half of the warps finish a tile, and a block's last one is not hidden.
        waves = math.ceil(self.count(problem) / card.multiprocessors)
        return max(multiplying, multiplying / 2 + finishing) + 2 * finishing / waves + 100


@dataclass(frozen=True)
class DirectTile(Tile):
    warp_m: int
    warp_n: int

    @property
    def k_slices(self) -> int:
        """The slices of sliced-K, among the eight warps."""
        return 8 * self.warp_m * self.warp_n // (self.block_m * self.block_n)

    @property
    def order(self) -> object:
        return self.k_slices

    @property
    def fragment_rows(self) -> tuple[int, int]:
        return self.warp_m // 8, self.warp_n // 8

    @property
    def sums_bytes(self) -> int:
        return self.k_slices * self.block_m * (self.block_n + 4) * 4

    def fragment_words(self, slot: int) -> int:
        return 4 * self.fragment_rows[slot]

    def block_k(self, problem: GemmProblem) -> int:
        return 64 // problem.dtype.itemsize * self.k_slices

    def step_cycles(self, problem: GemmProblem, card: Card, rows: int) -> float:
        """Predict one step's cycles, if so many of the operands' rows come from L2."""
        rate = card.mma_rate(problem.dtype) / (3 if problem.is_3xtf32 else 1)
        computing = self.block_m * self.block_n * self.block_k(problem) / rate
        preparing = sum(self.fragment_rows) * (40 if problem.is_3xtf32 else 24)
        loading = rows * self.block_k(problem) * problem.dtype.itemsize / card.architecture.l2_rate
        # With two warps to a scheduler, 3xTF32's splits, MMAs and loads hardly overlap.
        return (
            computing + preparing + loading / 2
            if problem.is_3xtf32
            else max(computing + preparing, loading)
        )

    def own_cycles(self, problem: GemmProblem, card: Card) -> float:
        step = max(self.step_cycles(problem, card, self.block_m + self.block_n), LOAD_CYCLES)
        return self.steps(problem) * step + 1200 + self.block_m * self.block_n / 6


@dataclass(frozen=True)
class DirectWgmmaTile(Tile):
    """For 3xTF32: one warpgroup splits the operands into shared memory, and one multiplies."""

    k_slices = 1

    @property
    def order(self) -> object:
        return "wgmma"

    @property
    def stage_bytes(self) -> int:
        return 2 * (self.block_m + self.block_n) * BLOCK_K_BYTES

    @property
    def stages(self) -> int:
        """They leave L1 the room that the loads need."""
        return (144 << 10) // self.stage_bytes

    def fits(self, problem: GemmProblem, card: Card) -> bool:
        return card.has_wgmma and problem.dtype == dtypes.FLOAT32

    def mainloop_cycles(self, problem: GemmProblem) -> float:
        """The producers bound it. The consumers take four boxes off them."""
        boxes = self.steps(problem) * (self.block_m + self.block_n) // 64
        return max(boxes - 4, 4) * _BOX_CYCLES + 1000

    def own_cycles(self, problem: GemmProblem, card: Card) -> float:
        return self.mainloop_cycles(problem) + 1200 + self.block_m * self.block_n / 6

    def cycles(self, problem: GemmProblem, card: Card) -> float:
        is_short = self.steps(problem) < 8
        return super().cycles(problem, card) + is_short * _WORTH_COMPILING


@dataclass(frozen=True)
class TallTile(Tile):
    """Each of eight warps has its own rows, and takes all the columns, `block_n` at a time."""

    depth: int  # of one step along k

    @property
    def slabs(self) -> int:
        """A warp's rows, in sixteens."""
        return self.block_m // 128

    @property
    def order(self) -> object:
        return self.depth

    def block_k(self, problem: GemmProblem) -> int:
        return self.depth

    def shared_bytes(self, problem: GemmProblem) -> int:
        columns = math.ceil(problem.n / self.block_n) * self.block_n
        return self.steps(problem) * self.depth * columns * problem.dtype.itemsize

    def words(self, problem: GemmProblem) -> int:
        """Count the registers of its rows of a, and of its sums."""
        return self.slabs * (self.steps(problem) * self.depth // 4 + self.block_n // 2)

    def resident_blocks(self, problem: GemmProblem, card: Card) -> int:
        by_registers = 256 // (self.words(problem) + 24 * self.slabs + 16)
        return min(by_registers, card.shared_bytes // (self.shared_bytes(problem) + 1024), 4)

    def fits(self, problem: GemmProblem, card: Card) -> bool:
        return self.resident_blocks(problem, card) >= 2

    def own_cycles(self, problem: GemmProblem, card: Card) -> float:
        padded = self.shared_bytes(problem) / problem.dtype.itemsize
        multiplying = (
            self.block_m * padded * (1 / card.mma_rate(problem.dtype) + 1 / 1024 / self.slabs)
        )
        # A row's runs of under 64 bytes use the memory less well.
        runs = problem.k * (1 + 2 / self.depth) + problem.n * (1 + 2 / self.block_n)
        moving = self.block_m * runs * problem.dtype.itemsize / card.memory_rate
        waiting = 2 * LOAD_CYCLES / self.resident_blocks(problem, card)
        return math.hypot(multiplying, moving, waiting)

    def cycles(self, problem: GemmProblem, card: Card) -> float:
        staging = 2000 + self.shared_bytes(problem) / 8
        waves = math.ceil(self.tiles_m(problem) / card.multiprocessors)
        return staging + waves * self.own_cycles(problem, card)


_FMA_TILES = {
    4: [
        FmaTile(128, 128, 16, 8, 8),
        FmaTile(128, 64, 16, 8, 4),
        FmaTile(64, 128, 16, 4, 8),
        FmaTile(64, 64, 32, 8, 4),
        FmaTile(64, 32, 32, 8, 4),
        FmaTile(32, 64, 32, 4, 8),
        FmaTile(32, 32, 64, 8, 4),
        FmaTile(32, 16, 64, 4, 4),
        FmaTile(16, 32, 64, 4, 4),
    ],
    8: [FmaTile(64, 64, 16, 4, 4), FmaTile(32, 32, 32, 4, 4)],
}
_MMA_TILES = [
    MmaTile(128, 256, 2),
    MmaTile(128, 128, 2),
    MmaTile(128, 64, 4),
    MmaTile(64, 64, 2),
    MmaTile(32, 64, 2),
    MmaTile(16, 128, 1),
]
_WGMMA_TILES = [
    *(WgmmaTile(128, columns, cluster) for columns in (256, 192, 160, 128) for cluster in (2, 1)),
    *(WgmmaTile(128, 128, cluster, is_pingpong=True) for cluster in (2, 1)),
    WgmmaTile(128, 64),
    *(WgmmaTile(64, columns) for columns in (256, 128, 64)),
]


_DIRECT_TILES: list[Tile] = [
    *(DirectTile(*shape, 32, 32) for shape in ((64, 128), (64, 64), (32, 64), (64, 32), (32, 32))),
    *(DirectTile(*shape, *shape) for shape in ((16, 32), (32, 16), (16, 16), (32, 8), (16, 8))),
    *(DirectTile(*shape, 16, 8) for shape in ((16, 32), (16, 64), (32, 32))),
    *(DirectWgmmaTile(64, columns) for columns in (128, 64)),
]
_TALL_TILES = [TallTile(m, n, depth) for m in (256, 128) for n in (32, 16) for depth in (32, 16)]


def candidates(problem: GemmProblem, card: Card) -> list[Tile]:
    tiles: dict[Engine, Sequence[Tile]] = {
        Engine.FMA: _FMA_TILES[max(problem.dtype.itemsize, 4)],
        Engine.MMA: _MMA_TILES,
        Engine.DIRECT: _DIRECT_TILES,
        Engine.TALL: _TALL_TILES,
        Engine.WGMMA: _WGMMA_TILES,
    }
    fitting = (tile for tile in tiles[problem.engine] if tile.fits(problem, card))
    return [tile for tile in fitting if tile.order is None or not problem.is_ordered]


@functools.lru_cache(maxsize=4096)
def best_tile(problem: GemmProblem, card: Card) -> tuple[Tile, float]:
    """Return the tile predicted to be fastest, and its cycles."""
    timed = ((tile, tile.cycles(problem, card)) for tile in candidates(problem, card))
    return min(timed, key=lambda pair: pair[1])


@functools.lru_cache(maxsize=4096)
def best_padded_tile(problem: GemmProblem, card: Card, period: int) -> Tile:
    """Return the tile predicted to be fastest on average, if only a part of each period is live."""

    def cycles(tile: Tile, share: float) -> float:
        skips = period % tile.block_m == 0 or period == problem.m
        live = math.ceil(share * period / tile.block_m) * tile.block_m if skips else period
        return tile.cycles(replace(problem, m=problem.m // period * live), card)

    return min(candidates(problem, card), key=lambda x: sum(cycles(x, y) for y in _LIVE_SHARES))
