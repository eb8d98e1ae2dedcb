"""The tiles of skinny GEMMs, and a model of their cycles. See templates/gemm/skinny.cuh."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from graphc.card import Card
from graphc.ir import dtypes
from graphc.kernels.config import ceil_div, power_of_two_above
from graphc.kernels.gemm.problem import GemmProblem
from graphc.kernels.gemm.tiles import Tile

WARPS = 8
DEPTH = 32  # of k, which a warp multiplies at a time
RESIDENT_BYTES = 32 << 10  # of a, up to which a block holds all of it
_HEADER_BYTES = 512  # of shared memory, for the rows' statistics
_SKEW_BYTES = 16  # after each row of an a that is held whole, which spreads the rows over the banks
_SMALL_STAGE = 12 << 10  # bytes, up to which a stage is made twice as deep
_PIPELINE_BYTES = 100 << 10  # more is not needed to keep the memory busy
_MOST_STAGES = 8
_MOST_SUMS = 128  # of a thread's registers
_SPLIT_KS = 2, 4, 8
_LEAST_SPLIT = 512
_L2_SHARE, _LONE_L2_SHARE = 0.45, 0.7  # of a multiprocessor's L2 rate, with the others and alone
_MMA_LATENCY, _START_CYCLES = 33, 2500
_EXCLUSION_CYCLES = 5000  # that are lost where two large neighbours cannot overlap
_SPLIT_CYCLES = 4000  # of the launch that adds the splits. With many rows, a norm's often does.


class WeightFormat(NamedTuple):
    """The layout of b: plain, or quantized in groups along k."""

    is_k_major: bool = True
    bits: int = 0
    group_size: int = 0


class Scaling(Enum):
    """Where quantized weights meet their scales. See templates/gemm/weights.cuh."""

    WEIGHTS, SUMS, BIASED_SUMS = "Weights", "Sums", "BiasedSums"


_EXPANDING_CYCLES = {Scaling.WEIGHTS: 60, Scaling.SUMS: 44, Scaling.BIASED_SUMS: 28}  # of 16 x 32


@dataclass(frozen=True)
class SkinnyTile(Tile):
    """The block has `block_n` columns of each of its `products`, which share a."""

    depth: int
    k_slices: int  # of sliced-K, among the warps
    weights: WeightFormat
    holds_a: bool  # all of its k, as opposed to a part in each stage
    products: int = 1
    # Blocks that start early go wherever there is room, so some multiprocessor would get two.
    is_exclusive: bool = False  # it claims over half of the shared memory, to prevent that

    def block_k(self, problem: GemmProblem) -> int:
        return self.depth

    @property
    def slabs(self) -> int:
        """The block's columns, in sixteens."""
        return self.products * self.block_n // 16

    @property
    def warp_slabs(self) -> int:
        return max(self.slabs * self.k_slices // WARPS, 1)

    def rows(self, problem: GemmProblem) -> int:
        return min(self.block_m, problem.m)

    def scaling(self, problem: GemmProblem) -> Scaling:
        if not self.weights.bits or problem.is_ordered or problem.is_3xtf32 or self.block_m > 8:
            return Scaling.WEIGHTS
        sums_a = self.weights.bits == 4 and self.holds_a and problem.k % 8 == 0
        return Scaling.BIASED_SUMS if sums_a else Scaling.SUMS

    def sum_words(self, problem: GemmProblem) -> int:
        return self.warp_slabs * self.block_m // 2 * (1 + problem.is_3xtf32)

    def resident_blocks(self, problem: GemmProblem) -> int:
        """Count the blocks that the registers hold. Some are those of waiting kernels."""
        words = self.sum_words(problem) + 24 * problem.is_3xtf32 + 8 * bool(self.weights.bits)
        return 4 if words <= 8 else 2 if words <= 32 else 1

    def weight_bytes(self, problem: GemmProblem) -> int:
        """Count one stage's bytes of b."""
        _, bits, group_size = self.weights
        count = self.block_n * self.depth
        if not bits:
            return self.products * count * problem.dtype.itemsize
        return self.products * (count * bits // 8 + _in_lines(count // group_size * 2))

    def stage_bytes(self, problem: GemmProblem) -> int:
        of_a = self.rows(problem) * self.depth * problem.dtype.itemsize
        return self.weight_bytes(problem) + _in_lines(of_a) * (not self.holds_a)

    def fixed_bytes(self, problem: GemmProblem) -> int:
        rows, k = self.rows(problem), self.steps(problem) * self.depth
        of_a = _in_lines(rows * (k * problem.dtype.itemsize + _SKEW_BYTES)) * self.holds_a
        if self.scaling(problem) is Scaling.BIASED_SUMS:
            chunk = min(self.weights.group_size, self.depth // self.k_slices)
            of_a += _in_lines(k // chunk * (rows + rows % 2) * 4)
        return _HEADER_BYTES + of_a

    def stages(self, problem: GemmProblem, card: Card) -> int:
        """Count the stages. If it can, it leaves room for the next kernel to fill its own."""
        fixed, stage = self.fixed_bytes(problem), self.stage_bytes(problem)
        half = min(card.shared_bytes // 2 - 2048, _PIPELINE_BYTES + fixed)
        wanted = min(self.steps(problem), _MOST_STAGES)
        room = half if half - fixed >= min(wanted, 3) * stage else card.shared_bytes
        return min((room - fixed) // stage, wanted)

    def shared_bytes(self, problem: GemmProblem, card: Card) -> int:
        fixed, stage = self.fixed_bytes(problem), self.stage_bytes(problem)
        sums = self.products * self.k_slices * self.rows(problem) * (self.block_n + 4) * 4
        claimed = (card.shared_bytes // 2 + 128) * self.is_exclusive
        return max(fixed + self.stages(problem, card) * stage, sums, claimed)

    def fits(self, problem: GemmProblem, card: Card) -> bool:
        has_pipeline = self.stages(problem, card) >= min(self.steps(problem), 2)
        has_room = has_pipeline and self.shared_bytes(problem, card) <= card.shared_bytes
        return has_room and self.sum_words(problem) <= _MOST_SUMS

    def own_cycles(self, problem: GemmProblem, card: Card) -> float:
        """Predict the cycles for which one block's arithmetic keeps its multiprocessor busy."""
        busy = min(self.slabs // self.warp_slabs * self.k_slices, 4)  # of the four schedulers
        units = self.slabs * self.steps(problem) * self.depth // DEPTH
        mmas = self.block_m // 4 * (6 if problem.is_3xtf32 else 1)
        expanding = (
            _EXPANDING_CYCLES[self.scaling(problem)] if self.weights.bits else 4
        ) + 70 * problem.is_3xtf32
        reading = self.block_m // 8 / self.warp_slabs * (30 if problem.is_3xtf32 else 4)
        multiplying = 4 * mmas * 2048 / card.mma_rate(dtypes.FLOAT16)
        return units * max((expanding + multiplying) / busy, reading)

    def cycles(self, problem: GemmProblem, card: Card) -> float:
        blocks, of_b = self.count(problem), self.steps(problem) * self.weight_bytes(problem)
        if not (self.weights.is_k_major or self.weights.bits):  # its rows may be under a cache line
            of_b = int(of_b * max(128 / (self.block_n * problem.dtype.itemsize), 1) ** 0.18)
        loaded = of_b + self.rows(problem) * problem.k_per_split * problem.dtype.itemsize
        each, l2_rate = blocks / card.multiprocessors, card.architecture.l2_rate
        fitting = card.shared_bytes // self.shared_bytes(problem, card)
        waves = math.ceil(each)
        crowd = max(waves, min(fitting, self.resident_blocks(problem), 2))
        terms = (
            each * of_b / self.tiles_m(problem) / card.memory_rate,
            each * loaded / (_L2_SHARE * l2_rate),
            crowd * loaded / (_LONE_L2_SHARE * l2_rate),
            crowd * self.own_cycles(problem, card),
            problem.k_per_split / 16 / self.k_slices * _MMA_LATENCY,
        )
        finishing = waves * (200 + self.products * self.rows(problem) * self.block_n / 8)
        finishing += _EXCLUSION_CYCLES * (fitting < 2)
        return _START_CYCLES + finishing + math.pow(sum(x**4 for x in terms), 1 / 4)


def _in_lines(nbytes: int) -> int:
    return nbytes + -nbytes % 128


def candidates(
    problem: GemmProblem, weights: WeightFormat, products: int, card: Card
) -> Iterator[SkinnyTile]:
    tallest = min(max(power_of_two_above(problem.m), 8), 128)
    holds_a = problem.m * problem.k_per_split * problem.dtype.itemsize <= RESIDENT_BYTES
    heights = {tallest, max(tallest // 2, 8), max(tallest // 4, 8)}
    for block_m, block_n in itertools.product(sorted(heights), (16, 32, 64, 128, 256)):
        if (slabs := products * block_n // 16) > 2 * WARPS:
            continue
        # With many rows, two slabs share each load of a.
        k_slices = min(max(WARPS * (1 + (block_m > 16)) // slabs, 1), WARPS)
        k_slices = 1 if problem.is_ordered else k_slices
        least = max(DEPTH * k_slices, 2 * DEPTH, weights.group_size)
        tile = SkinnyTile(block_m, block_n, least, k_slices, weights, holds_a, products)
        while 2 * tile.depth <= problem.k_per_split and tile.stage_bytes(problem) <= _SMALL_STAGE:
            tile = replace(tile, depth=2 * tile.depth)
        if tile.fits(problem, card):
            yield tile
            if card.has_dependent_launch and tile.count(problem) <= card.multiprocessors:
                yield replace(tile, is_exclusive=True)


@functools.lru_cache(maxsize=1024)
def best_choice(
    whole: GemmProblem, weights: WeightFormat, products: int, card: Card, may_split: bool
) -> tuple[GemmProblem, SkinnyTile] | None:
    """Return the split-K and the tile that are predicted to be fastest, if any tile fits."""
    lengths = {ceil_div(whole.k, count * _LEAST_SPLIT) * _LEAST_SPLIT for count in _SPLIT_KS}
    splits = (replace(whole, k_per_split=x) for x in sorted(lengths) if may_split and x < whole.k)
    choices = (
        (problem, tile)
        for problem in (whole, *splits)
        for tile in candidates(problem, weights, products, card)
    )

    def cycles(choice: tuple[GemmProblem, SkinnyTile]) -> float:
        problem, tile = choice
        partials = problem.split_k * (8 * problem.m * problem.n / card.multiprocessors + 4096)
        adding = _SPLIT_CYCLES / (1 if problem.m <= 8 else 3) + partials / card.memory_rate
        return tile.cycles(problem, card) + adding * (problem.split_k > 1)

    return min(choices, key=cycles, default=None)
