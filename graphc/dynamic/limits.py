"""Sets of positions that depend on run-time sizes, and how views move them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from graphc.dynamic.layout import capacity_of
from graphc.ir.dims import Size
from graphc.ir.types import Shape


class Limit(NamedTuple):
    """The first `size` positions of every `period`, rounded up to a multiple of `grain`."""

    size: Size
    period: int
    grain: int = 1

    @property
    def rounded_size(self) -> Size:
        if self.size % self.grain == 0:
            return self.size
        return (self.size + self.grain - 1) // self.grain * self.grain

    def in_tiles(self, unit: int) -> Limit:
        return self._replace(grain=math.lcm(self.grain, unit))


# The positions within all of these limits. To drop one is safe, since that only adds positions.
Limits: TypeAlias = frozenset[Limit]
UNLIMITED: Limits = frozenset()


def union(sets: Iterable[Limits]) -> Limits:
    """Return the limits that all the sets share, each at a grain that covers every one."""
    return functools.reduce(_shared, sets)


def _shared(first: Limits, second: Limits) -> Limits:
    if first == second:
        return first
    return frozenset(a.in_tiles(b.grain) for a in first for b in second if a[:2] == b[:2])


def tightest(limits: Limits) -> list[Limit]:
    """Return the limits by rising period, without those that a finer grain makes needless."""
    kept: dict[tuple[Size, int], Limit] = {}
    for limit in sorted(limits, key=lambda x: (x.period, str(x.size), x.grain)):
        kept.setdefault(limit[:2], limit)
    return list(kept.values())


@functools.lru_cache(1 << 12)
def along_axis(limits: Limits, extents: tuple[int, ...], axis: int) -> Limits:
    """Return those limits on an array's offsets that concern one axis, as limits on its index."""
    stride, found = math.prod(extents[axis:][1:]), []
    for size, period, grain in limits if math.prod(extents) else ():
        fits = period > stride and period % stride == 0 and stride * extents[axis] % period == 0
        if fits and (rows := size // stride) * stride == size:
            found.append(Limit(rows, period // stride, math.lcm(grain, stride) // stride))
    return frozenset(found)


@functools.lru_cache(1 << 12)
def on_offsets(limits: Limits, extents: tuple[int, ...], axis: int) -> Limits:
    """Return limits on the index of one axis as limits on the array's offsets."""
    stride = math.prod(extents[axis:][1:])
    return frozenset(
        Limit(size * stride, period * stride, grain * stride)
        for size, period, grain in limits
        if math.prod(extents) and extents[axis] % period == 0
    )


def moved(
    limits: Limits, old: Sequence[int], new: Sequence[int], axes: Mapping[int, int]
) -> Limits:
    """Carry limits to an array of other extents, in which each of `axes` keeps its indices."""
    found = UNLIMITED
    for source, target in axes.items() if limits else ():
        own = frozenset(
            limit._replace(period=new[target]) if limit.period == old[source] else limit
            for limit in along_axis(limits, tuple(old), source)
            if limit.period == old[source] or old[source] == new[target]
        )
        found |= on_offsets(own, tuple(new), target)
    return found


def same_axes(axes: Iterable[int]) -> dict[int, int]:
    return {axis: axis for axis in axes}


def true_elements(shape: Shape) -> Limits:
    """Return the limits of an input or an output that has these bounded sizes."""
    extents = tuple(map(capacity_of, shape))
    dynamic = ((axis, size) for axis, size in enumerate(shape) if not isinstance(size, int))
    own = (on_offsets(frozenset([Limit(x, extents[axis])]), extents, axis) for axis, x in dynamic)
    return UNLIMITED.union(*own)
