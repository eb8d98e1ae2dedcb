"""Padding a call's inputs to a plan's bounds, and trimming its outputs to their true shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from graphc.ir.sharding import Split
from graphc.ir.types import with_axis
from graphc.runtime.array import Array, Spread, buffers_for, joined
from graphc.runtime.context import Buffer, Context

Extents: TypeAlias = Mapping[int, int]  # the new extent of some axes
_Allocator: TypeAlias = Callable[[Context, int], Buffer]
_FILLER = 0xFF  # NaN in every float, so that padding which reached a result would show


def _from_pool(context: Context, nbytes: int) -> Buffer:
    return context.allocate(nbytes)


def padded_buffers(data: Array | np.ndarray, extents: Extents, spread: Spread) -> list[Buffer]:
    """Return buffers that hold `data`, as `spread` says, in front of its padding."""
    shape = tuple(extents.get(axis, size) for axis, size in enumerate(data.shape))
    if shape == data.shape:
        return buffers_for(data, spread)
    if isinstance(data, Array):
        inner_first = dict(reversed(list(extents.items())))  # which copies least
        context = data.context if spread.split else spread.contexts[0]
        return buffers_for(_resized(data.to(context), inner_first), spread)
    if spread.split:
        return buffers_for(_padded_on_host(data, shape), spread)
    # The rest of the first axis need not travel.
    rows = data if data.shape[1:] == shape[1:] else _padded_on_host(data, (len(data), *shape[1:]))
    buffers = [each.allocate(math.prod(shape) * data.itemsize) for each in spread.contexts]
    for buffer in buffers:
        buffer.context.write(buffer, rows)
    return buffers


def trimmed(result: Array, extents: Extents, allocate: _Allocator) -> Array:
    """Return the front of an array along some axes. That of the first axis alone is a view."""
    if (split := result.spread.split) is None or split.axis not in extents:
        return joined([_resized(shard, extents, allocate) for shard in result.shards], split)
    sizes = tuple(len(range(extents[split.axis])[x.start : x.stop]) for x in split.ranges)
    pairs = zip(result.shards, sizes, strict=True)
    shards = [_resized(shard, {**extents, split.axis: size}, allocate) for shard, size in pairs]
    return joined(shards, Split(split.axis, sizes))


def _padded_on_host(data: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    whole = np.full(math.prod(shape) * data.itemsize, _FILLER, np.uint8).view(data.dtype)
    whole.reshape(shape)[tuple(map(slice, data.shape))] = data
    return whole.reshape(shape)


def _resized(x: Array, extents: Extents, allocate: _Allocator = _from_pool) -> Array:
    """Cut or pad an array on one context, with one strided copy for each axis."""
    buffer, shape, context, event = x.buffer, x.shape, x.context, x.event
    for axis, extent in extents.items():
        rows, shape = math.prod(shape[:axis]), with_axis(shape, axis, extent)
        nbytes = math.prod(shape) * x.dtype.itemsize
        if nbytes in (0, buffer.nbytes) or (rows == 1 and nbytes < buffer.nbytes):
            buffer = buffer.view(0, nbytes)
            continue
        source, buffer = buffer, allocate(context, nbytes)
        if rows == 1:
            context.copy(buffer.view(0, source.nbytes), source)
        elif source.nbytes:
            context.copy_rows(buffer, source, rows)
        event = context.record()
    return Array(buffer, shape, x.dtype, event, x.check)
