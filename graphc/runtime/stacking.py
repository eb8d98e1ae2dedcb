"""Stacking arrays where they lie."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.runtime.array import Array, joined


def stacked(arrays: Sequence[Array]) -> Array:
    """Stack arrays along a new first axis. They are alike in type, and in how they are spread."""
    split = arrays[0].spread.split
    shards = [_on_one_context(each) for each in zip(*(x.shards for x in arrays), strict=True)]
    return joined(shards, split and split.along(split.axis + 1))


def _on_one_context(arrays: Sequence[Array]) -> Array:
    last = arrays[-1]
    context, nbytes = last.context, last.size * last.dtype.itemsize
    buffer = context.allocate(len(arrays) * nbytes)
    for number, each in enumerate(arrays if nbytes else ()):
        context.copy(buffer.view(number * nbytes, nbytes), each.buffer.view(0, nbytes))
    # A fault stays raised until it is reported, so the last step knows of all the others'.
    return Array(buffer, (len(arrays), *last.shape), last.dtype, context.record(), last.check)
