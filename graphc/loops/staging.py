"""Planning a loop's body as one persistent kernel."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

import networkx as nx

from graphc.card import LOAD_CYCLES, Card
from graphc.codegen.buffers import HELD_WORDS
from graphc.fusion.fuser import FusedGraph
from graphc.fusion.fusion import Fusion
from graphc.kernels.config import ceil_div
from graphc.kernels.registry import family_of
from graphc.kernels.source import DeviceFunction
from graphc.kernels.stages import StageBudget, StageOption
from graphc.loops.op import LoopBody
from graphc.loops.persistent import PersistentConfig, Scope, Staged, mailbox_pitch
from graphc.ops.creation import Input

_BARRIER_CYCLES = {Scope.BLOCK: 40, Scope.CLUSTER: 750, Scope.GRID: 1300, Scope.MAIL: 900}
_MOST_MAILED = 2048  # elements, all of which every block polls
_SHARED_LOAD_CYCLES = 50

_Level = list[tuple[Fusion, StageOption]]  # fusions that need nothing of each other


def persistent_configs(body: LoopBody, fused: FusedGraph, card: Card) -> Iterator[PersistentConfig]:
    """Yield a persistent kernel for each scope that the body fits."""
    limits = {Scope.BLOCK: 1, Scope.CLUSTER: card.largest_cluster, Scope.GRID: card.multiprocessors}
    limits |= {Scope.MAIL: card.multiprocessors} if _can_mail(body, fused) else {}
    for scope, limit in limits.items():
        if scope is not Scope.CLUSTER or 1 < limit <= card.multiprocessors:
            config = _plan(body, fused, card, scope, limit)
            if config is not None and config.shared_bytes <= card.shared_bytes:
                yield config


def _can_mail(body: LoopBody, fused: FusedGraph) -> bool:
    """Whether threads need only small alternating carries of each other, as in one fusion."""
    types = [body.carries[key] for key in fused.alternating]
    is_small = 0 < sum(x.count for x in types) <= _MOST_MAILED
    is_plain = all(x.anchor is None or x.anchor.is_contraction for x in fused.fusions)
    is_of_words = all(x.dtype.itemsize == 4 for x in types)
    return len(fused.fusions) == 1 and is_plain and is_small and is_of_words


def _plan(
    body: LoopBody, fused: FusedGraph, card: Card, scope: Scope, limit: int
) -> PersistentConfig | None:
    order = {fusion: number for number, fusion in enumerate(fused.fusions)}
    load_cycles = _SHARED_LOAD_CYCLES if scope in (Scope.BLOCK, Scope.MAIL) else LOAD_CYCLES
    budget = StageBudget(card, limit, body.given(Input), HELD_WORDS, load_cycles)
    levels = []
    for generation in nx.topological_generations(fused.fusions):
        if (level := _best_level(sorted(generation, key=order.__getitem__), budget)) is None:
            return None
        budget = replace(
            budget, spare_words=budget.spare_words - sum(x.held_words for _, x in level)
        )
        levels.append(level)

    blocks = min(limit, max(sum(x.config.tiles for _, x in level) for level in levels))
    if scope is Scope.CLUSTER:
        blocks = max(1 << (blocks - 1).bit_length(), 2)
    stages, has_barriers = [_dealt(level, blocks) for level in levels], _needs_barriers(fused)
    cycles = sum(length + _BARRIER_CYCLES[scope] * has_barriers for _, length in stages)
    cycles += sum(body.carries[key].count for key in fused.alternating) / 2 * (scope is Scope.MAIL)
    offsets, nbytes = _place_buffers(body, fused, scope)
    dealt, seconds = tuple(stage for stage, _ in stages), cycles / card.hertz
    return PersistentConfig(
        body, scope, blocks, dealt, has_barriers, fused.alternating, offsets, nbytes, seconds
    )


def _best_level(fusions: list[Fusion], budget: StageBudget) -> _Level | None:
    """Configure each fusion for all the blocks, or the lesser ones for what the longest leaves."""
    if (level := _configured(fusions, budget)) is None or len(level) == 1:
        return level
    longest, *lesser = sorted(level, key=lambda pair: -pair[1].tile_cycles)
    share = max((budget.blocks - longest[1].config.tiles) // 2, 1)
    smaller = replace(budget, blocks=share, spare_words=budget.spare_words - longest[1].held_words)
    crowded = [longest, *(_configured([fusion for fusion, _ in lesser], smaller) or lesser)]
    return min(crowded, level, key=lambda each: _dealt(each, budget.blocks)[1])


def _configured(fusions: list[Fusion], budget: StageBudget) -> _Level | None:
    level = []
    for fusion in fusions:
        if (option := _best_option(fusion, budget)) is None:
            return None
        budget = replace(budget, spare_words=budget.spare_words - option.held_words)
        level.append((fusion, option))
    return level


def _best_option(fusion: Fusion, budget: StageBudget) -> StageOption | None:
    def cycles(option: StageOption) -> tuple[float, int]:
        count = option.config.tiles
        return ceil_div(count, budget.blocks) * option.tile_cycles, count

    options = family_of(fusion.leader).stage_options(fusion, budget)
    fitting = (x for x in options if x.config.shared_bytes <= budget.card.shared_bytes)
    return min(fitting, key=cycles, default=None)


def _dealt(level: _Level, blocks: int) -> tuple[tuple[Staged, ...], float]:
    """Deal one stage's fusions out to blocks. Return them, and the busiest block's cycles."""
    staged: list[Staged] = []
    loads = [0.0] * blocks
    for fusion, option in sorted(level, key=lambda pair: -pair[1].tile_cycles):
        # A short fusion may be done sooner by the few blocks that the longest one leaves idle.
        count = option.config.tiles
        firsts = [x.blocks.stop % blocks for x in staged[-1:] + staged[:1]]
        choices = [
            range(x, x + min(count, most)) for x in firsts or [0] for most in (blocks, blocks - x)
        ]
        outcomes = {each: _with_tiles(loads, each, count, option.tile_cycles) for each in choices}
        takers = min(outcomes, key=lambda each: max(outcomes[each]))
        staged.append(Staged(DeviceFunction(fusion, option.config), takers))
        loads = outcomes[takers]
    return tuple(staged), max(loads)


def _with_tiles(loads: list[float], takers: range, count: int, cycles: float) -> list[float]:
    loads = list(loads)
    for rank, block in enumerate(takers):
        loads[block % len(loads)] += len(range(rank, count, len(takers))) * cycles
    return loads


def _needs_barriers(fused: FusedGraph) -> bool:
    """Whether a thread sees another's work, as it does unless the body is maps in place."""
    is_private = all(fusion.group.is_map for fusion in fused.fusions) and not fused.fusions.edges
    return bool(fused.alternating) or not is_private


def _place_buffers(
    body: LoopBody, fused: FusedGraph, scope: Scope
) -> tuple[dict[Hashable, int], int]:
    dag, results = body.computation.dag, set(body.computation.results)
    written = (node for fusion in fused.fusions for node in fusion.writes if node not in results)
    sizes: dict[Hashable, int] = {node: dag[node].type.nbytes for node in written}
    for key, type_ in body.carries.items():
        if scope is Scope.BLOCK or key not in body.returned:
            sizes[key, 0] = type_.nbytes
        if key in fused.alternating:
            sizes[key, 1] = 2 * 8 * mailbox_pitch(type_) if scope is Scope.MAIL else type_.nbytes
    offsets, end, unit = {}, 0, 16 if scope is Scope.BLOCK else 128
    for name, nbytes in sizes.items():
        offsets[name], end = end, end + -(-nbytes // unit) * unit
    return offsets, end
