"""Stacking a loop's results on their own contexts."""

from __future__ import annotations

from collections.abc import Iterable

from graphc.runtime.array import Array, joined
from graphc.runtime.context import Buffer


def stacked(calls: Iterable[list[Array]], steps: int, has_steps: bool = False) -> list[Array]:
    """Stack each result of the calls along a new first axis; or if it `has_steps`, along that.

    A call's results are let go at once, so that the next finds the same memory.
    """
    stacks, done, results = list[list[Buffer]](), 0, list[Array]()
    for arrays in calls:
        count = len(arrays[0]) if has_steps and arrays else 1
        stacks = stacks or [
            [x.context.allocate(x.nbytes // count * steps) for x in each.shards] for each in arrays
        ]
        results = [
            _added(*each, done, steps, has_steps) for each in zip(stacks, arrays, strict=True)
        ]
        done += count
        arrays.clear()
    return results


def _added(stack: list[Buffer], new: Array, done: int, steps: int, has_steps: bool) -> Array:
    shards, split = [], new.spread.split
    for buffer, x in zip(stack, new.shards, strict=True):
        if x.nbytes:
            place = buffer.view(buffer.nbytes // steps * done, x.nbytes)
            x.context.copy(place, x.buffer.view(0, x.nbytes))
        # A fault stays raised until it is reported, so the last step knows of all the others'.
        shape = steps, *x.shape[has_steps:]
        shards.append(Array(buffer, shape, x.dtype, x.context.record(), x.check))
    return joined(shards, split and split.along(split.axis + (not has_steps)))
