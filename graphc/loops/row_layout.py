"""How a scan's state is dealt out to threads, if its rows are independent of each other."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from graphc.ir.index import Index, unflatten
from graphc.kernels.config import WARP, ceil_div, dividing, power_of_two_above

MOST_ELEMENTS = 64  # of one array, in one thread
LANE = "lane"
_ELEMENTS_OF_A_LANE = 16, 4  # few lanes need few shuffles, and many fill the card

Position: TypeAlias = tuple[Index, ...]


class SharedAxis(NamedTuple):
    """An axis that threads share out. A thread has `elements` of it, from `start` on."""

    extent: int
    start: Index
    elements: int = 1


@dataclass(frozen=True)
class RowLayout:
    """A warp has one index of the `outer` axes, and consecutive indices of the `rows` axes.

    Several `lanes` may share a row, in which case they take turns along an axis of `width`. Every
    other axis lies in each thread's registers.
    """

    outer: tuple[int, ...]
    rows: tuple[int, ...]
    width: int = 1
    lanes: int = 1

    @property
    def row_count(self) -> int:
        return math.prod(self.rows)

    @property
    def rows_of_a_warp(self) -> int:
        return WARP // self.lanes

    @property
    def parts(self) -> int:
        """The warps that one outer index takes."""
        return ceil_div(self.row_count, self.rows_of_a_warp)

    @property
    def warps(self) -> int:
        return math.prod(self.outer) * self.parts

    @cached_property
    def axes(self) -> tuple[SharedAxis, ...]:
        axes: list[SharedAxis] = []
        for name, extents in (("outer", self.outer), ("row", self.rows)):
            position = unflatten(Index.variable(name, math.prod(extents)), extents)
            axes += map(SharedAxis, extents, position)
        shared = SharedAxis(self.width, Index.variable(LANE, self.lanes), self.width // self.lanes)
        return (*axes, shared) if self.lanes > 1 else tuple(axes)

    def matched(self, extents: tuple[int, ...]) -> dict[int, SharedAxis]:
        """Find an array's axes that threads share out: in order, and as much of it as possible."""
        best: dict[int, SharedAxis] = {}
        for count in range(1, min(len(extents), len(self.axes)) + 1):
            for places in itertools.combinations(range(len(extents)), count):
                for axes in itertools.combinations(self.axes, count):
                    found = dict(zip(places, axes, strict=True))
                    if all(extents[n] == axis.extent for n, axis in found.items()):
                        best = max(best, found, key=_threads_of)
        return best

    def row_axes(self, extents: tuple[int, ...]) -> list[int]:
        """Return where an array has the `rows` axes."""
        rows = self.axes[len(self.outer) :][: len(self.rows)]
        return [n for n, axis in self.matched(extents).items() if axis in rows]

    def elements(self, extents: tuple[int, ...]) -> int:
        """Count the elements of an array that a thread has."""
        return math.prod(extents) // _threads_of(self.matched(extents))

    def positions(self, extents: tuple[int, ...]) -> list[Position]:
        """List the elements of an array that a thread has."""
        matched = self.matched(extents)
        ranges = (
            [matched[n].start + i * self.lanes for i in range(matched[n].elements)]
            if n in matched
            else [Index(offset=i) for i in range(extent)]
            for n, extent in enumerate(extents)
        )
        return list(itertools.product(*ranges))

    def replicas(self, extents: tuple[int, ...]) -> list[Index]:
        """List the indices by which threads differ that have the same elements of an array."""
        matched = self.matched(extents).values()
        return [axis.start for axis in self.axes if axis not in matched]

    def __str__(self) -> str:
        count = math.prod(self.outer) * self.row_count
        threads = f"{self.lanes} threads" if self.lanes > 1 else "a thread"
        return f"{threads} for each of {count} rows" if count > 1 else threads


def row_layouts(state: tuple[int, ...], reduced: Collection[int]) -> Iterator[RowLayout]:
    """Yield the layouts worth trying for a state's shape, given the lengths of the reductions."""
    state, found = tuple(extent for extent in state if extent > 1), set()
    for count in reversed(range(len(state) + 1)):
        for places in itertools.combinations(range(len(state)), count):
            extents = tuple(state[n] for n in places)
            later = state[places[-1] + 1 :] if places else state
            shares = [(x, lanes) for x in later if x in reduced for lanes in _lane_counts(x)]
            # A sum over the last axis alone needs that axis alone within a warp.
            cuts = [0, count - 1] if count > 1 and extents[-1] in reduced else [0]
            for cut, (width, lanes) in itertools.product(cuts, [(1, 1), *shares]):
                layout = RowLayout(extents[:cut], extents[cut:], width, lanes)
                if layout not in found and layout.elements(state) <= MOST_ELEMENTS:
                    found.add(layout)
                    yield layout


def _lane_counts(width: int) -> list[int]:
    wishes = (power_of_two_above(ceil_div(width, each)) for each in _ELEMENTS_OF_A_LANE)
    return [lanes for wish in wishes if (lanes := dividing(min(wish, WARP), width)) > 1]


def _threads_of(matched: dict[int, SharedAxis]) -> int:
    return math.prod(axis.extent // axis.elements for axis in matched.values())
