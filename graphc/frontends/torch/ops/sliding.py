"""Convolutions, pools and resizing."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from graphc.errors import Error
from graphc.frontends.axes import along_axis
from graphc.frontends.torch.ops.pullback import pullback
from graphc.frontends.torch.table import AtenCall, translates
from graphc.ir import dtypes
from graphc.ir.dims import Size
from graphc.ir.types import product
from graphc.nn import convolutions
from graphc.nn.resizing import interpolate
from graphc.ops import reduce, slicing
from graphc.ops.convolution import convolve, convolve_transposed
from graphc.ops.core import Value
from graphc.ops.creation import zeros_like
from graphc.ops.indexing import checked_index, flat_index, scatter_checked, take_checked
from graphc.ops.movement import moveaxis
from graphc.ops.passing import where
from graphc.ops.reduce import wide_float
from graphc.ops.windows import windows


def _each(sizes: Sequence[int], rank: int) -> list[int]:
    return list(sizes) * rank if len(sizes) == 1 else list(sizes)


@translates("convolution")
def convolution(
    x: Value, weight: Value, bias: Value | None, *geometry: Any, call: AtenCall
) -> Value:
    strides, padding, dilations, is_transposed, more, groups = geometry
    strides, padding, dilations, more = (
        _each(each, x.ndim - 2) for each in (strides, padding, dilations, more)
    )
    pairs = [(a, a - b * is_transposed) for a, b in zip(padding, more, strict=True)]
    function = convolve_transposed if is_transposed else convolve
    y = function(x, weight, strides, pairs, dilations, groups, call.options.convolution_precision)
    return y if bias is None else y + along_axis(bias, 1, y)


@translates("convolution_backward")
def convolution_backward(
    grad: Value, x: Value, weight: Value, _: Any, *rest: Any, call: AtenCall
) -> list[Value | None]:
    *geometry, mask = rest
    return [
        pullback(lambda x: convolution(x, weight, None, *geometry, call=call), x, grad)
        if mask[0]
        else None,
        pullback(lambda w: convolution(x, w, None, *geometry, call=call), weight, grad)
        if mask[1]
        else None,
        reduce.sum(grad, (0, *range(2, grad.ndim))) if mask[2] else None,
    ]


def _batched(x: Value, rank: int) -> Value:
    return x if x.ndim == rank + 2 else x[None]


def _space_offsets(x: Value, rank: int) -> Value:
    """Return each place's offset among the last axes, which is what a pool's indices are."""
    return x.graph.arange(product(x.shape[-rank:]), dtype=dtypes.INT32).reshape(
        1, 1, *x.shape[-rank:]
    )


def _maxima(seen: Value, offsets: Value, rank: int, call: AtenCall) -> list[Value]:
    """Return the maxima over the last axes, and their `offsets`: the first, or the last NaN."""
    axes = range(-rank, 0)
    largest = reduce.max(seen, axes, keepdims=True)
    candidates = where(
        (seen == largest) & (offsets >= 0), offsets, dtypes.extremes(offsets.dtype)[1]
    )
    last_nan = reduce.max(where(seen != seen, offsets, -1), axes, keepdims=True)
    index = where(largest != largest, last_nan, reduce.min(candidates, axes, keepdims=True))
    return [each.reshape(call.shape) for each in (largest, index)]


def _pools(rank: int) -> None:
    def windows_of(x: Value, fill: Any, taps: Any, strides: Any, *rest: Any) -> Value:
        padding, dilations, is_ceiled = rest
        geometry = [_each(each, rank) for each in (taps, strides or taps, dilations)]
        pairs = convolutions.pool_padding(x, _each(padding, rank), is_ceiled, *geometry)
        return windows(slicing.pad(x, [(0, 0), (0, 0), *pairs], constant_values=fill), *geometry)

    @translates(f"max_pool{rank}d_with_indices")
    def max_pool(x: Value, *geometry: Any, call: AtenCall) -> list[Value]:
        seen = windows_of(_batched(x, rank), dtypes.extremes(x.dtype)[0], *geometry)
        return _maxima(seen, windows_of(_space_offsets(x, rank), -1, *geometry), rank, call)

    @translates(f"max_pool{rank}d_with_indices_backward")
    def max_pool_backward(grad: Value, x: Value, *rest: Any) -> Value | None:
        *geometry, indices = rest
        grad, indices = (_batched(each, rank)[..., *[None] * rank] for each in (grad, indices))
        is_chosen = windows_of(_space_offsets(x, rank), -1, *geometry) == indices.astype(
            dtypes.INT32
        )
        spread = where(is_chosen, grad, 0)
        return pullback(
            lambda x: windows_of(_batched(x, rank), 0, *geometry), zeros_like(x), spread
        )

    @translates(f"avg_pool{rank}d")
    def average_pool(x: Value, taps: Any, strides: Any, padding: Any, *rest: Any) -> Value:
        is_ceiled, counts_padding, divisor = rest
        # A window may overhang by any amount, as in a global pool that is written with a huge one.
        strides, axes = strides or taps, zip(x.shape[-rank:], _each(padding, rank), strict=True)
        rooms = [size + 2 * each if isinstance(size, int) else math.inf for size, each in axes]
        taps = list(map(min, _each(taps, rank), rooms))
        if divisor is None:
            strides, padding = _each(strides, rank), _each(padding, rank)
            y = getattr(convolutions, f"avg_pool{rank}d")(
                _batched(x, rank),
                taps,
                stride=strides,
                padding=padding,
                ceil_mode=is_ceiled,
                count_include_pad=counts_padding,
            )
        else:
            seen = windows_of(
                _batched(wide_float(x), rank), 0, taps, strides, padding, [1], is_ceiled
            )
            y = reduce.sum(seen, range(-rank, 0)) / divisor
        return y if x.ndim == y.ndim else y[0]

    @translates(f"avg_pool{rank}d_backward")
    def average_pool_backward(grad: Value, x: Value, *geometry: Any) -> Value | None:
        return pullback(lambda x: average_pool(x, *geometry), zeros_like(x), grad)

    @translates(f"_adaptive_avg_pool{rank}d")
    def adaptive_average_pool(x: Value, sizes: Sequence[Size]) -> Value:
        y = wide_float(x)
        for axis, count in enumerate(sizes, x.ndim - rank):
            seen, is_inside = _adaptive_windows(y, axis, count)
            y = reduce.sum(where(is_inside, seen, 0), axis + 1) / reduce.sum(is_inside, 1)
        return y

    @translates(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_average_pool_backward(grad: Value, x: Value) -> Value | None:
        return pullback(lambda x: adaptive_average_pool(x, grad.shape[-rank:]), zeros_like(x), grad)

    @translates(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(x: Value, sizes: Sequence[int], *, call: AtenCall) -> list[Value]:
        def windows_at(y: Value, fill: Any) -> Value:
            for axis, count in enumerate(sizes, 2):
                seen, is_inside = _adaptive_windows(y, axis, count)
                y = moveaxis(where(is_inside, seen, fill), axis + 1, -1)
            return y

        seen = windows_at(_batched(x, rank), dtypes.extremes(x.dtype)[0])
        return _maxima(seen, windows_at(_space_offsets(x, rank), -1), rank, call)

    @translates(f"adaptive_max_pool{rank}d_backward")
    def adaptive_max_pool_backward(grad: Value, x: Value, indices: Value) -> Value:
        return _put_in_planes(grad, indices, x.shape, rank, adds=True)

    @translates(f"max_unpool{rank}d")
    def max_unpool(x: Value, indices: Value, *_: Any, call: AtenCall) -> Value:
        return _put_in_planes(x, indices, call.shape, rank, adds=False)


def _adaptive_windows(x: Value, axis: int, count: Size) -> tuple[Value, Value]:
    """Return x with `count` windows and their taps in place of an axis, and which taps count."""
    size, graph = int(x.shape[axis]), x.graph
    if not size or not (count := int(count)):
        raise Error("an axis is empty")
    if size % count == 0:
        seen = x.reshape(*x.shape[:axis], count, size // count, *x.shape[axis + 1 :])
        return seen, graph.ones(seen.shape[axis : axis + 2] + (1,) * (x.ndim - axis - 1), bool)
    window = graph.arange(count)[:, None]
    places = window * size // count + graph.arange(math.ceil(size / count) + 1)
    is_inside = places * count < (window + 1) * size
    seen = take_checked(x, where(is_inside, places, 0), axis)
    return seen, is_inside[..., *[None] * (x.ndim - axis - 1)]


def _put_in_planes(x: Value, indices: Value, shape: Sequence[Size], rank: int, adds: bool) -> Value:
    """Scatter x into zeros, at offsets among the last axes."""
    planes, area = product(shape[:-rank]), product(shape[-rank:])
    flat = planes, product(x.shape[-rank:])
    own = checked_index(indices.reshape(flat), area, wraps=False)
    offsets = flat_index([x.graph.arange(planes)[:, None], own], (planes, area))
    zeros = x.graph.zeros(planes * area, x.dtype)
    return scatter_checked(zeros, offsets, x.reshape(flat), 0, adds).reshape(shape)


_pools(2)
_pools(3)


def _nearest(mode: str, x: Value, sizes: Any, factors: Any) -> Value:
    return interpolate(x, sizes or None, factors or None, mode)


for _rank in (1, 2, 3):
    translates(f"upsample_nearest{_rank}d.vec")(functools.partial(_nearest, "nearest"))
    translates(f"_upsample_nearest_exact{_rank}d.vec")(functools.partial(_nearest, "nearest-exact"))
