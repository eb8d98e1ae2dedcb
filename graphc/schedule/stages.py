"""The layouts that a fusion can take as a stage of a persistent kernel, and the cycles of each.

A stage is short, so what counts is the length of one tile, not the card's throughput.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from graphc.card import Card
from graphc.fusion.fusion import Fusion
from graphc.kernels.choose import choose_config
from graphc.kernels.config import THREADS, WARP, KernelConfig, ceil_div, dividing, widest_vector
from graphc.kernels.gemm import tiles
from graphc.kernels.gemm.direct import DirectConfig, is_fixed
from graphc.kernels.pointwise.config import MapConfig
from graphc.kernels.reduce.config import ReduceConfig
from graphc.ops.reduce import Reduce, ReduceShape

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
    config: KernelConfig
    tile_cycles: float
    held_words: int


def best_option(fusion: Fusion, room: Room) -> Option | None:
    def cycles(option: Option) -> tuple[float, int]:
        count = option.config.tiles
        return ceil_div(count, room.blocks) * option.tile_cycles, count

    options = _options(fusion, room)
    fitting = (x for x in options if x.config.shared_bytes <= room.card.shared_bytes)
    return min(fitting, key=cycles, default=None)


def _options(fusion: Fusion, room: Room) -> Iterator[Option]:
    if fusion.products:
        for tile in tiles.candidates(tiles.GemmProblem.of(fusion), room.card):
            assert isinstance(tile, tiles.DirectTile)
            yield _product(fusion, DirectConfig.of(fusion, tile), room)
    elif fusion.group.lines is not None:
        for config in _reductions(fusion, fusion.group.lines):
            yield _reduction(fusion, config, room)
    elif fusion.anchor is None:
        each = MapConfig.choose(fusion, room.blocks * THREADS)
        yield _sweeps(fusion, each, each.width, room)
    else:  # these walk along a line, or through the indices, and wait for memory as they go
        other = choose_config(fusion, replace(room.card, multiprocessors=room.blocks), None)
        visits = ceil_div(fusion.group.elements, other.tiles * THREADS)
        longest = max(fusion.dag[node].type.count for node in fusion.reads) // other.tiles
        yield Option(other, (2 + visits + longest / THREADS) * room.load_cycles, 0)


def _reductions(fusion: Fusion, lines: ReduceShape) -> Iterator[ReduceConfig]:
    widest = dividing(widest_vector(fusion), lines.length if lines.inner == 1 else lines.inner)
    for width in dict.fromkeys((widest, 1)):
        for lanes in (1 << power for power in range(9)):
            abreast = 1 if lines.inner == 1 else THREADS // lanes
            if lanes < 2 * lines.length:
                yield ReduceConfig(lines, width, lanes, abreast)


def _instructions(fusion: Fusion, count: int) -> int:
    """For one element of the nodes that have `count`."""
    return sum(
        fusion.dag[node].op.cost for node in fusion.nodes if fusion.dag[node].type.count == count
    )


def _sweeps(
    fusion: Fusion, config: KernelConfig, visited: int, room: Room, more: float = 0
) -> Option:
    """If each thread visits so many elements."""
    dag, group = fusion.dag, fusion.group
    fixed = {x.source for x in group.reads if x.source in room.fixed and x.visits == group.elements}
    words = sum(ceil_div(visited * dag[node].type.dtype.itemsize, 4) for node in fixed)
    if config.tiles > room.blocks or words > room.spare_words:
        fixed, words = set(), 0
    moved = [dag[node].type for node in fusion.reads + fusion.writes if node not in fixed]
    nbytes = sum(min(x.count, visited * THREADS) * x.dtype.itemsize for x in moved)
    work = _instructions(fusion, group.elements) + sum(x.count > group.elements // 2 for x in moved)
    computing = work * (_DEPENDENT_CYCLES + 2 * visited) + more
    waits = room.load_cycles * ceil_div(visited, _LOADS_AT_ONCE * (2 if words else 1))
    return Option(config, waits + max(computing, nbytes / room.card.architecture.l2_rate), words)


def _reduction(fusion: Fusion, config: ReduceConfig, room: Room) -> Option:
    visited, span = config.steps * config.width, config.lanes * config.abreast
    shuffles = max(min(span, WARP) // config.abreast, 1).bit_length() - 1
    combining = shuffles * _SHUFFLE_CYCLES + _SHARING_CYCLES * bool(config.shared_bytes)
    count = sum(isinstance(fusion.dag[node].op, Reduce) for node in fusion.group.members)
    per_line = _instructions(fusion, config.lines.count) * config.line_width
    # Lanes that read far apart take a cache line each.
    is_scattered = config.is_rows and config.lanes * config.width < min(8, config.lines.length // 4)
    chain = count * combining + (visited * (1 + 2 * is_scattered) + per_line) * _DEPENDENT_CYCLES
    return _sweeps(fusion, config, visited, room, chain)


def _product(fusion: Fusion, config: DirectConfig, room: Room) -> Option:
    tile, seen = config.tile, set[int]()
    may_hold = config.tiles <= room.blocks and config.fetches_whole
    cycles, words = float(room.load_cycles + 2 * _SHARING_CYCLES), 0
    for node, problem in zip(fusion.products, config.problems, strict=True):
        steps, lines = tile.steps(problem), 0
        for slot, operand in enumerate(fusion.dag.operands(node)):
            needed = steps * tile.patch_words(problem, slot)
            fits = may_hold and words + needed <= room.spare_words
            if operand not in seen and fits and is_fixed(fusion, operand, room.fixed):
                words += needed
            elif operand not in seen:
                lines += (tile.block_m, tile.block_n)[slot]
            seen.add(operand)
        least = 0 if config.fetches_whole else room.load_cycles
        cycles += steps * max(tile.step_cycles(problem, room.card, lines), least)
    visited = ceil_div(tile.block_m * tile.block_n, THREADS)
    work = _instructions(fusion, fusion.group.elements) + 2 * tile.k_slices * len(fusion.products)
    finishing = work * (_DEPENDENT_CYCLES + 2 * visited) + visited * len(fusion.writes) * 40
    return Option(config, cycles + finishing, words)
