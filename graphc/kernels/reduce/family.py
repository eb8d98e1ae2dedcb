"""The family of reductions and cumulative sums."""

from __future__ import annotations

from collections.abc import Iterator

from graphc.card import Card
from graphc.fusion.fusion import Fusion
from graphc.fusion.group import FusionGroup
from graphc.ir.dag import Computation, Dag
from graphc.ir.reduce_shape import ReduceShape
from graphc.kernels.config import THREADS, WARP, KernelConfig, dividing, widest_vector
from graphc.kernels.family import Family, LoweringOptions
from graphc.kernels.reduce.config import ReduceConfig
from graphc.kernels.reduce.cumsum import CumsumConfig
from graphc.kernels.reduce.split import split_long_sums
from graphc.kernels.stages import (
    DEPENDENT_CYCLES,
    SHARING_CYCLES,
    StageBudget,
    StageOption,
    instructions,
    vector_loop_option,
)
from graphc.ops.reduce import CumulativeSum, Reduce

_SHUFFLE_CYCLES = 30


class ReduceFamily(Family):
    """A reduction takes in others over the same lines, and maps of their elements or totals."""

    ops = Reduce, CumulativeSum

    def rewrite(self, computation: Computation, options: LoweringOptions) -> Computation:
        return computation if options.is_staged else split_long_sums(computation, options.card)

    def admits(self, dag: Dag, host: FusionGroup, guest: FusionGroup) -> bool:
        if (lines := host.lines) is None:
            return False
        return (
            guest.elements in (lines.elements, lines.count)
            if guest.is_map
            else guest.lines == lines
        )

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        lines = fusion.group.lines
        yield (
            CumsumConfig.choose(fusion)
            if lines is None
            else ReduceConfig.choose(fusion, lines, card)
        )

    def stage_options(self, fusion: Fusion, budget: StageBudget) -> Iterator[StageOption]:
        if (lines := fusion.group.lines) is None:
            return super().stage_options(fusion, budget)
        return (_stage_option(fusion, each, budget) for each in _stage_configs(fusion, lines))


def _stage_configs(fusion: Fusion, lines: ReduceShape) -> Iterator[ReduceConfig]:
    widest = dividing(widest_vector(fusion), lines.length if lines.inner == 1 else lines.inner)
    for width in dict.fromkeys((widest, 1)):
        for lanes in (1 << power for power in range(9)):
            abreast = 1 if lines.inner == 1 else THREADS // lanes
            if lanes < 2 * lines.length:
                yield ReduceConfig(lines, width, lanes, abreast)


def _stage_option(fusion: Fusion, config: ReduceConfig, budget: StageBudget) -> StageOption:
    visited, span = config.steps * config.width, config.lanes * config.abreast
    shuffles = max(min(span, WARP) // config.abreast, 1).bit_length() - 1
    combining = shuffles * _SHUFFLE_CYCLES + SHARING_CYCLES * bool(config.shared_bytes)
    count = sum(isinstance(fusion.dag[node].op, Reduce) for node in fusion.group.members)
    per_line = instructions(fusion, config.lines.count) * config.line_width
    # Lanes that read far apart take a cache line each.
    is_scattered = config.is_rows and config.lanes * config.width < min(8, config.lines.length // 4)
    chain = count * combining + (visited * (1 + 2 * is_scattered) + per_line) * DEPENDENT_CYCLES
    return vector_loop_option(fusion, config, visited, budget, chain)
