"""The layouts that a part can take as a stage of a persistent kernel, and the cycles of each.

A stage is short, so what counts is the length of one tile, not the card's throughput.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from graphc.card import Card
from graphc.kernels.choose import choose_layout
from graphc.kernels.direct import DirectLayout, is_fixed
from graphc.kernels.layout import THREADS, WARP, Layout, ceil_div, dividing, widest_vector
from graphc.kernels.map import MapLayout
from graphc.kernels.reduction import ReductionLayout
from graphc.ops.reduce import Lines, Reduce
from graphc.passes import tiles
from graphc.passes.part import Part

_DEPENDENT_CYCLES = 4  # between two instructions of one chain
_LOADS_AT_ONCE = 32  # elements of each of two operands, or twice as many if one is held
_SHUFFLE_CYCLES = 30
_SHARING_CYCLES = 120  # to combine across warps, through shared memory


@dataclass(frozen=True)
class Room:
    """What a stage has to work with."""

    card: Card
    blocks: int
    fixed: Container[int]  # nodes that are the same in every step
    spare_words: int  # of the registers that outlast a step
    load_cycles: int


@dataclass(frozen=True)
class Option:
    layout: Layout
    tile_cycles: float
    held_words: int


def best_option(part: Part, room: Room) -> Option | None:
    def cycles(option: Option) -> tuple[float, int]:
        count = option.layout.tiles
        return ceil_div(count, room.blocks) * option.tile_cycles, count

    options = _options(part, room)
    fitting = (x for x in options if x.layout.shared_bytes <= room.card.shared_bytes)
    return min(fitting, key=cycles, default=None)


def _options(part: Part, room: Room) -> Iterator[Option]:
    if part.products:
        for tile in tiles.candidates(tiles.Product.of(part), room.card):
            assert isinstance(tile, tiles.DirectTile)
            yield _product(part, DirectLayout.of(part, tile), room)
    elif part.group.lines is not None:
        for layout in _reductions(part, part.group.lines):
            yield _reduction(part, layout, room)
    elif part.anchor is None:
        each = MapLayout.choose(part, room.blocks * THREADS)
        yield _sweeps(part, each, each.width, room)
    else:  # these walk along a line, or through the indices, and wait for memory as they go
        other = choose_layout(part, replace(room.card, multiprocessors=room.blocks), None)
        visits = ceil_div(part.group.elements, other.tiles * THREADS)
        longest = max(part.dag[node].type.count for node in part.reads) // other.tiles
        yield Option(other, (2 + visits + longest / THREADS) * room.load_cycles, 0)


def _reductions(part: Part, lines: Lines) -> Iterator[ReductionLayout]:
    widest = dividing(widest_vector(part), lines.length if lines.inner == 1 else lines.inner)
    for width in dict.fromkeys((widest, 1)):
        for lanes in (1 << power for power in range(9)):
            abreast = 1 if lines.inner == 1 else THREADS // lanes
            if lanes < 2 * lines.length:
                yield ReductionLayout(lines, width, lanes, abreast)


def _instructions(part: Part, count: int) -> int:
    """For one element of the nodes that have `count`."""
    return sum(part.dag[node].op.cost for node in part.nodes if part.dag[node].type.count == count)


def _sweeps(part: Part, layout: Layout, visited: int, room: Room, more: float = 0) -> Option:
    """If each thread visits so many elements."""
    dag, group = part.dag, part.group
    fixed = {x.source for x in group.reads if x.source in room.fixed and x.visits == group.elements}
    words = sum(ceil_div(visited * dag[node].type.dtype.itemsize, 4) for node in fixed)
    if layout.tiles > room.blocks or words > room.spare_words:
        fixed, words = set(), 0
    moved = [dag[node].type for node in part.reads + part.writes if node not in fixed]
    nbytes = sum(min(x.count, visited * THREADS) * x.dtype.itemsize for x in moved)
    work = _instructions(part, group.elements) + sum(x.count > group.elements // 2 for x in moved)
    computing = work * (_DEPENDENT_CYCLES + 2 * visited) + more
    waits = room.load_cycles * ceil_div(visited, _LOADS_AT_ONCE * (2 if words else 1))
    return Option(layout, waits + max(computing, nbytes / room.card.architecture.l2_rate), words)


def _reduction(part: Part, layout: ReductionLayout, room: Room) -> Option:
    visited, span = layout.steps * layout.width, layout.lanes * layout.abreast
    shuffles = max(min(span, WARP) // layout.abreast, 1).bit_length() - 1
    combining = shuffles * _SHUFFLE_CYCLES + _SHARING_CYCLES * bool(layout.shared_bytes)
    count = sum(isinstance(part.dag[node].op, Reduce) for node in part.group.members)
    per_line = _instructions(part, layout.lines.count) * layout.line_width
    # Lanes that read far apart take a cache line each.
    is_scattered = layout.is_rows and layout.lanes * layout.width < min(8, layout.lines.length // 4)
    chain = count * combining + (visited * (1 + 2 * is_scattered) + per_line) * _DEPENDENT_CYCLES
    return _sweeps(part, layout, visited, room, chain)


def _product(part: Part, layout: DirectLayout, room: Room) -> Option:
    tile, seen = layout.tile, set[int]()
    may_hold = layout.tiles <= room.blocks and layout.fetches_whole
    cycles, words = float(room.load_cycles + 2 * _SHARING_CYCLES), 0
    for node, product in zip(part.products, layout.products, strict=True):
        steps, lines = tile.steps(product), 0
        for slot, operand in enumerate(part.dag.operands(node)):
            needed = steps * tile.patch_words(product, slot)
            fits = may_hold and words + needed <= room.spare_words
            if operand not in seen and fits and is_fixed(part, operand, room.fixed):
                words += needed
            elif operand not in seen:
                lines += (tile.rows, tile.columns)[slot]
            seen.add(operand)
        least = 0 if layout.fetches_whole else room.load_cycles
        cycles += steps * max(tile.step_cycles(product, room.card, lines), least)
    visited = ceil_div(tile.rows * tile.columns, THREADS)
    work = _instructions(part, part.group.elements) + 2 * tile.slices * len(part.products)
    finishing = work * (_DEPENDENT_CYCLES + 2 * visited) + visited * len(part.writes) * 40
    return Option(layout, cycles + finishing, words)
