"""The family of matrix products (GEMMs). `lowering.py` picks an engine, and `tiles.py` a tile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphc.card import Card, Speed
from graphc.dynamic.limits import Limits
from graphc.dynamic.liveness import Liveness
from graphc.fusion.fusion import Fusion
from graphc.fusion.group import FusionGroup
from graphc.ir.dag import Computation, Dag
from graphc.ir.op import Kind
from graphc.kernels.config import THREADS, KernelConfig, ceil_div
from graphc.kernels.family import Family, LoweringOptions, Unit
from graphc.kernels.gemm import lowering, tiles
from graphc.kernels.gemm.direct import DirectConfig, DirectWgmmaConfig, is_fixed
from graphc.kernels.gemm.float16 import split_large_products
from graphc.kernels.gemm.fma import FmaConfig
from graphc.kernels.gemm.gates import cut_sliced_products
from graphc.kernels.gemm.liveness import live_rows_and_steps
from graphc.kernels.gemm.merging import merge_products
from graphc.kernels.gemm.ops import Engine, Gemm, SplitMatMul
from graphc.kernels.gemm.padding import pad_odd_rows
from graphc.kernels.gemm.problem import GemmProblem
from graphc.kernels.gemm.rewrites import absorb_transposes, expand_thin_products
from graphc.kernels.gemm.skinny.lowering import lower_skinny_products
from graphc.kernels.gemm.tall import TallConfig
from graphc.kernels.gemm.tensor_cores import MmaConfig, WgmmaConfig, straddling
from graphc.kernels.gemm.tiles import (
    DirectTile,
    DirectWgmmaTile,
    FmaTile,
    MmaTile,
    TallTile,
    Tile,
    WgmmaTile,
)
from graphc.kernels.stages import (
    DEPENDENT_CYCLES,
    SHARING_CYCLES,
    StageBudget,
    StageOption,
    instructions,
)
from graphc.ops.core import Value
from graphc.ops.linalg import MatMul
from graphc.passes.simplify import simplify

_MOST_GEMMS = 8  # in one stage of a persistent kernel
_CONFIGS: dict[type[Tile], Any] = {
    FmaTile: FmaConfig,
    DirectTile: DirectConfig,
    DirectWgmmaTile: DirectWgmmaConfig,
    TallTile: TallConfig,
    MmaTile: MmaConfig,
    WgmmaTile: WgmmaConfig,
}


class GemmFamily(Family):
    """A GEMM takes in maps as its epilogue; and in a persistent kernel, GEMMs of its shape."""

    ops = (MatMul,)

    def rewrite(self, computation: Computation, options: LoweringOptions) -> Computation:
        if not computation.has(MatMul):
            return computation
        if not options.is_batch_invariant:
            computation = absorb_transposes(computation)
        if options.is_staged:
            return simplify(cut_sliced_products(computation))
        computation = lower_skinny_products(computation, options)
        if options.lifts_params:
            computation = merge_products(computation, options.precision, options.card)
        if not options.is_batch_invariant:
            computation = expand_thin_products(computation)
        computation = pad_odd_rows(computation)
        return split_large_products(computation, options)

    def lower(
        self, op: MatMul, operands: Sequence[Value], options: LoweringOptions
    ) -> Value | None:
        precision, card = op.precision or options.precision, options.card
        if isinstance(op, Gemm):
            return None
        if isinstance(op, SplitMatMul):
            return lowering.lower_3xfp16(operands, card)
        if options.is_staged:
            return lowering.lower_for_stage(operands, precision, card)
        return lowering.lower_for_launch(operands, precision, card, options.is_batch_invariant)

    def admits(self, dag: Dag, group: FusionGroup, other: FusionGroup) -> bool:
        if other.anchor is None:
            return other.is_epilogue_of(group)
        gemms = [x for n in group.members + other.members if (x := dag[n]).op.kind is Kind.ANCHOR]
        return len(gemms) <= _MOST_GEMMS and all(
            isinstance(x.op, Gemm) and x.op.is_staged and x.type == gemms[0].type for x in gemms
        )

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        problem = GemmProblem.of(fusion)
        if problem.engine is Engine.WGMMA:
            streamed = sum(fusion.dag[x].type.dtype.itemsize for x in fusion.read_in_step)
            problem = replace(problem, straddles=straddling(fusion), streamed=streamed)
        best, _ = tiles.best_tile(problem, card)
        if periods := [x.period for x in fusion.live.get("row", ())]:
            best = tiles.best_padded_tile(problem, card, periods[0])
        yield (config := _CONFIGS[type(best)]).of(fusion, best, card)
        for tile in tiles.candidates(problem, card):
            if tile != best and tile.order == best.order:
                yield config.of(fusion, tile, card)

    def live_work(self, fusion: Fusion, facts: Liveness) -> Mapping[str, Limits]:
        return live_rows_and_steps(fusion, facts)

    def stage_options(self, fusion: Fusion, budget: StageBudget) -> Iterator[StageOption]:
        for tile in tiles.candidates(GemmProblem.of(fusion), budget.card):
            if isinstance(tile, DirectTile):
                yield _stage_option(fusion, DirectConfig.of(fusion, tile, budget.card), budget)
            elif isinstance(tile, DirectWgmmaTile) and len(fusion.anchors) == 1:
                config = DirectWgmmaConfig.of(fusion, tile, budget.card)
                cycles = tile.mainloop_cycles(config.problem) + _other_cycles(fusion, tile, budget)
                yield StageOption(config, cycles, 0)

    def compute_seconds(self, fusion: Fusion, speed: Speed) -> float:
        problem, epilogue = GemmProblem.of(fusion), super().compute_seconds(fusion, speed)
        if speed.card is None:
            return epilogue + fusion.group.elements * problem.k_per_split / speed.multiply_adds
        return epilogue + tiles.best_tile(problem, speed.card)[1] / speed.card.hertz

    def multiply_adds(self, fusion: Fusion) -> Iterator[tuple[Unit, int]]:
        for problem in (GemmProblem.of(fusion, node) for node in fusion.anchors):
            yield problem.unit, problem.batch * problem.m * problem.k * problem.n


def _stage_option(fusion: Fusion, config: DirectConfig, budget: StageBudget) -> StageOption:
    tile, seen = config.tile, set[int]()
    may_hold = config.tiles <= budget.blocks and config.fetches_whole
    cycles, words = _other_cycles(fusion, tile, budget), 0
    for node, problem in zip(fusion.anchors, config.problems, strict=True):
        steps, rows = tile.steps(problem), 0
        for slot, operand in enumerate(fusion.dag.operands(node)):
            needed = steps * tile.fragment_words(slot)
            fits = may_hold and words + needed <= budget.spare_words
            if operand not in seen and fits and is_fixed(fusion, operand, budget.fixed):
                words += needed
            elif operand not in seen:
                rows += (tile.block_m, tile.block_n)[slot]
            seen.add(operand)
        least = 0 if config.fetches_whole else budget.load_cycles
        cycles += steps * max(tile.step_cycles(problem, budget.card, rows), least)
    return StageOption(config, cycles, words)


def _other_cycles(fusion: Fusion, tile: DirectTile | DirectWgmmaTile, budget: StageBudget) -> float:
    """Predict a stage's cycles beside its mainloop: the first load, and the epilogue."""
    visited = ceil_div(tile.block_m * tile.block_n, THREADS)
    work = instructions(fusion, fusion.group.elements) + 2 * tile.k_slices * len(fusion.anchors)
    finishing = work * (DEPENDENT_CYCLES + 2 * visited) + visited * len(fusion.writes) * 40
    return budget.load_cycles + 2 * SHARING_CYCLES + finishing
