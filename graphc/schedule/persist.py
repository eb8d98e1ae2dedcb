"""Planning a loop's body as one persistent kernel."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

import networkx as nx

from graphc.card import Card
from graphc.kernels.buffers import HELD_WORDS
from graphc.kernels.persistent import PersistentLayout, Scope, Staged
from graphc.kernels.source import Body as Placed
from graphc.ops.creation import Input
from graphc.ops.loop import STEP, Body
from graphc.passes.fuse import Fused
from graphc.passes.tiles import LOAD_CYCLES
from graphc.schedule.cost import CYCLES_A_SECOND
from graphc.schedule.stages import Option, Room, best_option

_BARRIER_CYCLES = {Scope.BLOCK: 40, Scope.CLUSTER: 750, Scope.GRID: 1500}
_SHARED_LOAD_CYCLES = 50


def persistent_ways(body: Body, fused: Fused, card: Card) -> Iterator[PersistentLayout]:
    """One for each scope that the body fits."""
    limits = {Scope.BLOCK: 1, Scope.CLUSTER: card.largest_cluster, Scope.GRID: card.multiprocessors}
    for scope, limit in limits.items():
        if scope is not Scope.CLUSTER or 1 < limit <= card.multiprocessors:
            layout = _plan(body, fused, card, scope, limit)
            if layout is not None and layout.shared_bytes <= card.shared_bytes:
                yield layout


def _plan(
    body: Body, fused: Fused, card: Card, scope: Scope, limit: int
) -> PersistentLayout | None:
    dag, order = body.computation.dag, {part: number for number, part in enumerate(fused.parts)}
    fixed = {x for key, x in body.leaves.items() if type(dag[x].op) is Input and key != STEP}
    room = Room(
        card, limit, fixed, HELD_WORDS, _SHARED_LOAD_CYCLES if scope is Scope.BLOCK else LOAD_CYCLES
    )
    levels: list[list[tuple[Placed, Option]]] = []
    for generation in nx.topological_generations(fused.parts):
        levels.append([])
        for part in sorted(generation, key=order.__getitem__):
            if (option := best_option(part, room)) is None:
                return None
            room = replace(room, spare_words=room.spare_words - option.held_words)
            levels[-1].append((Placed(part, option.layout), option))

    blocks = min(limit, max(sum(x.layout.tiles for x, _ in level) for level in levels))
    if scope is Scope.CLUSTER:
        blocks = max(1 << (blocks - 1).bit_length(), 2)
    stages, has_barriers = [_dealt(level, blocks) for level in levels], _needs_barriers(fused)
    cycles = sum(length + _BARRIER_CYCLES[scope] * has_barriers for _, length in stages)
    offsets, nbytes = _place_buffers(body, fused, scope)
    dealt = tuple(stage for stage, _ in stages)
    return PersistentLayout(
        body,
        scope,
        blocks,
        dealt,
        has_barriers,
        fused.alternating,
        offsets,
        nbytes,
        cycles / CYCLES_A_SECOND,
    )


def _dealt(level: list[tuple[Placed, Option]], blocks: int) -> tuple[tuple[Staged, ...], float]:
    """The parts of one stage, side by side, and the cycles of its busiest block."""
    staged, loads, first = [], [0.0] * blocks, 0
    for placed, option in sorted(level, key=lambda pair: -pair[1].tile_cycles):
        rounds, rest = divmod(placed.layout.tiles, blocks)
        for turn in range(blocks):
            loads[(first + turn) % blocks] += (rounds + (turn < rest)) * option.tile_cycles
        staged.append(Staged(placed, first, holds=placed.layout.tiles <= blocks))
        first = (first + rest) % blocks
    return tuple(staged), max(loads)


def _needs_barriers(fused: Fused) -> bool:
    """Not if the body is maps that update in place: then no thread sees another's work."""
    is_private = all(part.group.is_map for part in fused.parts) and not fused.parts.edges
    return bool(fused.alternating) or not is_private


def _place_buffers(body: Body, fused: Fused, scope: Scope) -> tuple[dict[Hashable, int], int]:
    dag, results = body.computation.dag, set(body.computation.results)
    written = (node for part in fused.parts for node in part.writes if node not in results)
    sizes: dict[Hashable, int] = {node: dag[node].type.nbytes for node in written}
    for key, type_ in body.carries.items():
        if scope is Scope.BLOCK or key not in body.returned:
            sizes[key, 0] = type_.nbytes
        if key in fused.alternating:
            sizes[key, 1] = type_.nbytes
    offsets, end, unit = {}, 0, 16 if scope is Scope.BLOCK else 128
    for name, nbytes in sizes.items():
        offsets[name], end = end, end + -(-nbytes // unit) * unit
    return offsets, end
