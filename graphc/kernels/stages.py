"""What the families share for costing a fusion as a stage of a persistent kernel.

A stage is short, so what counts is the latency of one tile, not the card's throughput.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from graphc.card import Card
from graphc.fusion.fusion import Fusion
from graphc.kernels.config import THREADS, KernelConfig, ceil_div

DEPENDENT_CYCLES = 4  # between two instructions of one chain
SHARING_CYCLES = 120  # to combine across warps, through shared memory
_LOADS_AT_ONCE = 32  # elements of each of two operands, or twice as many if one is cached


@dataclass(frozen=True)
class StageBudget:
    """What a stage has to work with."""

    card: Card
    blocks: int
    fixed: Container[int]  # nodes that are the same in every step
    spare_words: int  # of the registers that outlast a step
    load_cycles: int


@dataclass(frozen=True)
class StageOption:
    config: KernelConfig
    tile_cycles: float
    held_words: int  # of the registers that outlast a step


def instructions(fusion: Fusion, count: int) -> int:
    """Count the instructions for one element of the nodes that have `count` elements."""
    return sum(
        x.op.cost for x in map(fusion.dag.__getitem__, fusion.nodes) if x.type.count == count
    )


def vector_loop_option(
    fusion: Fusion, config: KernelConfig, visited: int, budget: StageBudget, more: float = 0
) -> StageOption:
    """Cost a loop in which each thread visits so many elements, and takes `more` cycles."""
    dag, group = fusion.dag, fusion.group
    fixed = {
        x.source for x in group.reads if x.source in budget.fixed and x.visits == group.elements
    }
    words = sum(ceil_div(visited * dag[node].type.dtype.itemsize, 4) for node in fixed)
    if config.tiles > budget.blocks or words > budget.spare_words:
        fixed, words = set(), 0
    moved = [dag[node].type for node in fusion.reads + fusion.writes if node not in fixed]
    nbytes = sum(min(x.count, visited * THREADS) * x.dtype.itemsize for x in moved)
    work = instructions(fusion, group.elements) + sum(x.count > group.elements // 2 for x in moved)
    computing = work * (DEPENDENT_CYCLES + 2 * visited) + more
    waits = budget.load_cycles * ceil_div(visited, _LOADS_AT_ONCE * (2 if words else 1))
    return StageOption(
        config, waits + max(computing, nbytes / budget.card.architecture.l2_rate), words
    )
