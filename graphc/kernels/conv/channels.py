"""Giving 16-bit images whole vectors of channels, which is what tensor cores load.

Odd channels are padded with zeros. An image of a few, such as a stem's three colours, would be
mostly padding, so a window's taps along all but its last axis first join its channels.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from graphc.ir import dtypes
from graphc.kernels.config import power_of_two_above
from graphc.ops.collective import materialize
from graphc.ops.convolution import Convolution
from graphc.ops.core import Value
from graphc.ops.movement import moveaxis, reshape, swapaxes
from graphc.ops.slicing import narrow, pad

_VECTOR = 8


def has_odd_channels(op: Convolution, x: Value) -> bool:
    return op.groups == 1 and x.dtype in dtypes.HALVES and x.type.extents[-1] % _VECTOR > 0


def in_whole_vectors(
    op: Convolution, x: Value, other: Value, lower: Callable[[Convolution, Value, Value], Value]
) -> Value:
    """Build the output or the weight's gradient, from a convolution that `lower` is given."""
    windows = other.shape[1:-1] if op.gives == "weight" else op.extents
    channels, rank = x.type.extents[-1], op.rank
    ones, zeros = (1,) * rank, (0,) * rank
    if channels > _VECTOR or op.taps == ones:
        inner, taps, image = op, ones, x
    elif op.taps == op.strides:  # patches, which do not overlap
        inner, taps = replace(op, taps=ones, strides=ones, dilations=ones, before=zeros), op.taps
        image = x.graph.apply(op.slide(windows), x)
    else:
        geometry = {name: getattr(op, name) for name in ("taps", "strides", "dilations")}
        span = (windows[-1] - 1) * op.strides[-1] + (op.taps[-1] - 1) * op.dilations[-1] + 1
        leading: dict[str, Any] = {name: (*each[:-1], 1) for name, each in geometry.items()}
        last: dict[str, Any] = {name: (*ones[1:], each[-1]) for name, each in geometry.items()}
        inner, taps = replace(op, before=zeros, **last), leading["taps"]
        image = x.graph.apply(replace(op.slide((*windows[:-1], span)), **leading), x)
    image = reshape(image, (*image.shape[: 1 + rank], -1, channels))
    joined = materialize(_joined(image))
    # The taps that remain come first in the weight, and those that have joined the channels next.
    is_turned = taps != ones and inner.taps != ones
    if op.gives == "output":
        weight = moveaxis(other, rank, 1) if is_turned else other
        shape = other.shape[0], *inner.taps, *image.shape[-2:]
        return lower(inner, joined, _joined(reshape(weight, shape)))
    weight = _parted(lower(inner, joined, other), *image.type.extents[-2:])
    if is_turned:
        return moveaxis(reshape(weight, (-1, op.taps[-1], *taps[:-1], channels)), 1, rank)
    return reshape(weight, (-1, *op.taps, channels))


def _run(taps: int) -> int:
    """Pad a channel's taps to a part or a multiple of a vector. A copy then divides no index."""
    return power_of_two_above(taps) if taps < _VECTOR else taps + -taps % _VECTOR


def _joined(x: Value) -> Value:
    """Turn (…, taps, channels) into whole vectors, with each channel's taps together."""
    x = _padded(swapaxes(x, -1, -2), _run(x.type.extents[-2]))
    x = reshape(x, (*x.shape[:-2], -1))
    return _padded(x, x.type.extents[-1] + -x.type.extents[-1] % _VECTOR)


def _parted(x: Value, taps: int, channels: int) -> Value:
    runs = reshape(narrow(x, -1, 0, channels * _run(taps)), (*x.shape[:-1], channels, -1))
    return swapaxes(narrow(runs, -1, 0, taps), -1, -2)


def _padded(x: Value, length: int) -> Value:
    return pad(x, [*[(0, 0)] * (x.ndim - 1), (0, length - x.shape[-1])])
