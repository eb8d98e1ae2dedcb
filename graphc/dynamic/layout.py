"""The layout of a padded axis's true elements.

An axis that a reshape has merged keeps each part's padding: batch * time is `batch` runs of `time`
live rows, each followed by dead ones. So merging and splitting such axes moves nothing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from graphc.ir import dims
from graphc.ir.dims import Size
from graphc.ir.types import Shape, product


class AxisFactor(NamedTuple):
    """One digit of a position. Of its `capacity` values, the first `size` are live."""

    size: Size
    capacity: int


AxisLayout: TypeAlias = tuple[AxisFactor, ...]  # outermost first. Only the first can be static.


def capacity_of(size: Size) -> int:
    """Return the extent of an axis of this size in memory. A dynamic one is never empty."""
    return size if isinstance(size, int) else max(dims.upper_bound(size), 1)


def prefix(size: Size) -> AxisLayout:
    """Return the layout in which all the live elements come first."""
    return (AxisFactor(size, capacity_of(size)),)


def size_of(layout: AxisLayout) -> Size:
    return product([factor.size for factor in layout])


def extent_of(layout: AxisLayout) -> int:
    return math.prod(factor.capacity for factor in layout)


def is_static(layout: AxisLayout) -> bool:
    return all(isinstance(factor.size, int) for factor in layout)


def merged(layouts: Iterable[AxisLayout]) -> AxisLayout:
    """Return the layout of adjacent axes as one. A static factor joins the one before it."""
    factors = [AxisFactor(1, 1)]
    for factor in itertools.chain(*layouts):
        if isinstance(factor.size, int) or factors[-1].size == 1:
            size, capacity = factors.pop()
            factor = AxisFactor(size * factor.size, capacity * factor.capacity)
        factors.append(factor)
    return tuple(factors)


def regrouped(layout: AxisLayout, shape: Shape) -> list[AxisLayout] | None:
    """Split one axis into those of `shape`, or return None if its padding is in the way."""
    pending, axes = list(reversed(layout)), list[AxisLayout]()
    for size in shape:
        taken = []
        while size != 1:
            if not pending:
                return None
            factor = pending.pop()
            if (rest := _quotient(size, factor.size)) is None:
                inner = _quotient(factor.size, size)
                if not isinstance(inner, int) or inner < 1 or factor.capacity % inner:
                    return None
                pending.append(AxisFactor(inner, inner))
                factor, rest = AxisFactor(size, factor.capacity // inner), 1
            taken.append((factor,))
            size = rest
        axes.append(merged(taken))
    return None if any(factor.size != 1 for factor in pending) else axes


def matching_runs(old: Sequence[Size], new: Sequence[Size]) -> Iterator[tuple[range, range]]:
    """Cut two shapes of one size into the shortest runs of axes that have equal sizes."""
    ends = {size: end for end, size in enumerate(_running_products(new), 1)}
    first = 0, 0
    for end, size in enumerate(_running_products(old), 1):
        if end < len(old) and ends.get(size, 0) > first[1]:
            yield range(first[0], end), range(first[1], ends[size])
            first = end, ends[size]
    yield range(first[0], len(old)), range(first[1], len(new))


def _running_products(sizes: Sequence[Size]) -> Iterator[Size]:
    return itertools.accumulate(sizes, lambda a, b: a * b)


def _quotient(a: Size, b: Size) -> Size | None:
    return quotient if (quotient := a // b) * b == a else None
