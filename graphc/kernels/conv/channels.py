"""Giving 16-bit images whole vectors of channels, which is what tensor cores load.

Odd channels are padded with zeros. An image of a few, such as a stem's three colours, would be
mostly padding, so a window's taps along the leading axes first join its channels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from graphc.ir import dtypes
from graphc.ops.collective import materialize
from graphc.ops.convolution import Convolution
from graphc.ops.core import Value
from graphc.ops.movement import moveaxis, reshape
from graphc.ops.slicing import narrow, pad
from graphc.ops.windows import Slide

_VECTOR = 8
_WORTH_A_PLAIN_GEMM = 1.25  # times the bytes, if all the taps join the channels


def has_odd_channels(op: Convolution, x: Value) -> bool:
    return op.groups == 1 and x.dtype in dtypes.HALVES and x.type.extents[-1] % _VECTOR > 0


def in_whole_vectors(
    op: Convolution, x: Value, other: Value, lower: Callable[[Convolution, Value, Value], Value]
) -> Value:
    """Build the output or the weight's gradient, from a convolution that `lower` is given."""
    windows = other.shape[1:-1] if op.gives == "weight" else op.extents
    outputs, channels = other.shape[-1 if op.gives == "weight" else 0], x.type.extents[-1]
    last, inner = op.rank, op
    if channels < _VECTOR and math.prod(op.taps) > 1:
        slide, inner = _joining(op, tuple(map(int, windows)), channels)
        x = reshape(x.graph.apply(slide, x), (x.shape[0], *slide.extents, -1))
    joined = x.shape[-1]
    x = materialize(_padded(x))
    # The last axis's taps, where they remain, come before those that have joined the channels.
    kept = inner.taps[-1] if inner is not op else 1
    if op.gives == "output":
        weight = moveaxis(other, last, 1) if kept > 1 else other
        return lower(inner, x, _padded(reshape(weight, (outputs, *inner.taps, joined))))
    weight = narrow(lower(inner, x, other), -1, 0, joined)
    if kept > 1:
        return moveaxis(reshape(weight, (outputs, kept, *op.taps[:-1], channels)), 1, last)
    return reshape(weight, (outputs, *op.taps, channels))


def _joining(op: Convolution, windows: tuple[int, ...], channels: int) -> tuple[Slide, Convolution]:
    """Return the view that joins taps to the channels, and the convolution that remains."""
    ones, zeros, whole = (1,) * op.rank, (0,) * op.rank, op.slide(windows)
    pointwise = replace(op, taps=ones, strides=ones, dilations=ones, before=zeros)
    span = (windows[-1] - 1) * op.strides[-1] + (op.taps[-1] - 1) * op.dilations[-1] + 1
    of_all, of_leading = (_rounded(math.prod(x) * channels) for x in (op.taps, op.taps[:-1]))
    if of_all * windows[-1] <= _WORTH_A_PLAIN_GEMM * of_leading * span:
        return whole, pointwise
    geometry = {name: getattr(op, name) for name in ("taps", "strides", "dilations")}
    leading = {name: (*each[:-1], 1) for name, each in geometry.items()}
    remaining = {name: (*ones[1:], each[-1]) for name, each in geometry.items()}
    return replace(whole, extents=(*windows[:-1], span), **leading), replace(pointwise, **remaining)


def _rounded(channels: int) -> int:
    return channels + -channels % _VECTOR


def _padded(x: Value) -> Value:
    return pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.type.extents[-1] % _VECTOR)])
