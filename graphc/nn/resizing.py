"""Resizing signals, images and volumes."""

from __future__ import annotations

import math
from fractions import Fraction
from numbers import Real
from typing import Any

from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.dims import Size
from graphc.ir.types import as_shape
from graphc.ops.core import Value
from graphc.ops.elementwise import floor, maximum, minimum, relu
from graphc.ops.indexing import take_checked
from graphc.ops.movement import repeat
from graphc.ops.operation import operation
from graphc.ops.passing import where
from graphc.ops.reduce import like_float, wide_float

_NEAREST = {
    "nearest": 0.0,
    "nearest-exact": 0.5,
}  # the point of a new element that picks an old one
_RANKS = {"bilinear": 2, "trilinear": 3}
_MODES = *_NEAREST, "linear", *_RANKS


@operation
def interpolate(
    x: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Value:
    """Resize the axes after the batch and the channels, to a `size` or by a `scale_factor`.

    The modes are PyTorch's: `nearest`, `nearest-exact`, `linear` (for any number of axes),
    `bilinear` and `trilinear`.

    >>> nn.interpolate(graphc.Graph().input("x", ("batch", 3, 8, "width")), scale_factor=2).shape
    (batch, 3, 16, 2*width)
    """
    if (rank := x.ndim - 2) < 1:
        raise Error("expected a batch, channels, and at least one spatial axis")
    if mode not in _MODES:
        raise unknown("mode", mode, _MODES)
    if _RANKS.get(mode, rank) != rank:
        raise Error(f"the mode {mode!r} is for {_RANKS[mode]} spatial axes, not {rank}")
    if align_corners and mode in _NEAREST:
        raise Error("align_corners is for the linear modes")
    if (size is None) == (scale_factor is None):
        raise Error("give either a size or a scale_factor")
    factors = _for_each_axis(scale_factor, rank, "scale_factor")
    sizes = (
        map(_scaled, x.shape[2:], factors) if size is None else _for_each_axis(size, rank, "size")
    )
    y = x if mode in _NEAREST else wide_float(x)
    for axis, new, factor in zip(range(2, x.ndim), as_shape(list(sizes)), factors, strict=True):
        if x.shape[axis] == 0 and new != 0:
            raise Error(f"axis {axis} is empty, so it has nothing to interpolate")
        if mode in _NEAREST:
            y = _nearest(y, axis, new, factor, _NEAREST[mode])
        elif new != x.shape[axis]:
            y = _linear(y, axis, new, factor, align_corners)
    return y if mode in _NEAREST else like_float(y, x)


def _for_each_axis(given: Any, rank: int, what: str) -> list[Any]:
    listed = list(given) if isinstance(given, list | tuple) else [given] * rank
    if len(listed) != rank:
        raise Error(f"{what} must be one number or {rank}, not {given!r}")
    return listed


def _scaled(size: Size, factor: Any) -> Size:
    if not isinstance(factor, Real) or not 0 < float(factor) < math.inf:
        raise Error(f"a scale_factor must be a positive number, not {factor!r}")
    if isinstance(size, int):
        return math.floor(size * float(factor))
    ratio = Fraction(float(factor)).limit_denominator()
    return size * ratio.numerator // ratio.denominator


def _spacing(x: Value, old: Size, new: Size, factor: float | None, dtype: dtypes.DType) -> Value:
    """Return the distance between new elements, in old ones. It is rounded as in PyTorch."""
    if factor is not None:  # an axis that keeps its size is copied, whatever the factor
        return where(x.graph.constant(new) == old, 1, x.graph.constant(1 / factor, dtype))
    return x.graph.constant(old, dtype) / maximum(x.graph.constant(new, dtype), 1)


def _nearest(x: Value, axis: int, new: Size, factor: float | None, offset: float) -> Value:
    old = x.shape[axis]
    times = new // old if old != 0 else 1
    if isinstance(times, int) and new == old * times and factor in (None, times):
        return repeat(x, times, axis)  # a view, whose gradient is a sum and no scatter
    centres = x.graph.arange(new, dtype=dtypes.FLOAT32) + offset
    return _gather(x, centres * _spacing(x, old, new, factor, dtypes.FLOAT32), axis)


def _linear(x: Value, axis: int, new: Size, factor: float | None, align_corners: bool) -> Value:
    old, position = x.shape[axis], x.graph.arange(new, dtype=x.dtype)
    if align_corners:
        at = position * _spacing(x, old - 1, new - 1, None, x.dtype)
    else:
        at = relu((position + 0.5) * _spacing(x, old, new, factor, x.dtype) - 0.5)
    weight = (at - floor(at)).reshape(new, *[1] * (x.ndim - axis - 1))
    return _gather(x, at, axis) * (1 - weight) + _gather(x, floor(at) + 1, axis) * weight


def _gather(x: Value, at: Value, axis: int) -> Value:
    """Return the elements at coordinates that are not negative, rounded down into the axis."""
    return take_checked(x, minimum(at.astype(dtypes.INT32), x.shape[axis] - 1), axis)
