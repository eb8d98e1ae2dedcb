"""Normalisations. Their statistics are at least float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir.types import Shape, ShapeLike, as_count, as_shape, product
from graphc.nn.params import layer_name, layer_param
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.creation import is_training
from graphc.ops.elementwise import maximum, rsqrt, square
from graphc.ops.operation import operation
from graphc.ops.passing import where
from graphc.ops.reduce import like_float, wide_float
from graphc.ops.tracking import track


@operation
def layer_norm(
    x: Value,
    normalized_shape: ShapeLike | None = None,
    *,
    eps: float = 1e-5,
    elementwise_affine: bool = True,
    bias: bool = True,
    name: str | None = None,
) -> Value:
    """Normalise x to mean 0 and variance 1 over its last axes (by default one); scale and shift.

    >>> y = nn.layer_norm(graphc.Graph().input("x", (1, 2)))
    >>> graphc.compile(y, on="cpu")(x=[[10, 30]]).numpy().round(3)
    array([[-1.,  1.]], dtype=float32)
    """
    shape = _last_sizes(x, normalized_shape)
    y = _standardized(wide_float(x), range(-len(shape), 0), eps)
    if elementwise_affine:
        name = layer_name(x, "layer_norm", name)
        y = y * layer_param(x, f"{name}.weight", shape, "ones")
        y = y + layer_param(x, f"{name}.bias", shape, "zeros") if bias else y
    return like_float(y, x)


@operation
def rms_norm(
    x: Value,
    normalized_shape: ShapeLike | None = None,
    *,
    eps: float | None = None,
    elementwise_affine: bool = True,
    name: str | None = None,
) -> Value:
    """Divide x by the root mean square of its last axes; scale. `eps` defaults to the type's."""
    shape, wide = _last_sizes(x, normalized_shape), wide_float(x)
    eps = float(np.finfo(wide.dtype).eps) if eps is None else eps
    y = wide * rsqrt(reduce.mean(square(wide), range(-len(shape), 0), keepdims=True) + eps)
    if elementwise_affine:
        y = y * layer_param(x, f"{layer_name(x, 'rms_norm', name)}.weight", shape, "ones")
    return like_float(y, x)


@operation
def group_norm(
    x: Value, num_groups: int, *, eps: float = 1e-5, affine: bool = True, name: str | None = None
) -> Value:
    """Normalise each sample's groups of channels to mean 0 and variance 1; scale and shift."""
    if (channels := _channels(x)) % as_count(num_groups, "num_groups"):
        raise Error(f"{channels} channels do not divide into {num_groups} groups")
    grouped = wide_float(x).reshape(x.shape[0], num_groups, channels // num_groups, *x.shape[2:])
    y = _standardized(grouped, range(2, grouped.ndim), eps).reshape(x.shape)
    if affine:
        name = layer_name(x, "group_norm", name)
        y = y * _per_channel(x, f"{name}.weight", "ones") + _per_channel(x, f"{name}.bias", "zeros")
    return like_float(y, x)


@operation
def batch_norm(
    x: Value,
    *,
    eps: float = 1e-5,
    momentum: float = 0.1,
    affine: bool = True,
    name: str | None = None,
) -> Value:
    """Normalise each channel, on axis 1, to mean 0 and variance 1; scale and shift.

    Training uses the batch's statistics, and moves the running ones toward them by `momentum`.
    Other programs use the running ones.
    """
    name, wide, axes = layer_name(x, "batch_norm", name), wide_float(x), (0, *range(2, x.ndim))
    running_mean, running_var = (
        layer_param(wide, f"{name}.running_{key}", (_channels(x),), init, trainable=False)
        for key, init in (("mean", "zeros"), ("var", "ones"))
    )
    mean = reduce.mean(wide, axes)
    variance = reduce.mean(square(wide - _along_channels(mean, x)), axes)
    count = x.graph.constant(product([x.shape[axis] for axis in axes]), wide.dtype)
    unbiased = variance * (count / maximum(count - 1, 1))
    training = is_training(x.graph)
    mean = where(training, track(mean, running_mean, mean, momentum), running_mean)
    variance = where(training, track(variance, running_var, unbiased, momentum), running_var)
    scale = _along_channels(rsqrt(variance + eps), x)
    centred = wide - _along_channels(mean, x)
    if not affine:
        return like_float(centred * scale, x)
    scale = scale * _per_channel(x, f"{name}.weight", "ones")
    return like_float(centred * scale + _per_channel(x, f"{name}.bias", "zeros"), x)


def _standardized(x: Value, axes: range, eps: float) -> Value:
    centred = x - reduce.mean(x, axes, keepdims=True)  # first, since E[x²] - E[x]² would cancel
    return centred * rsqrt(reduce.mean(square(centred), axes, keepdims=True) + eps)


def _last_sizes(x: Value, normalized_shape: ShapeLike | None) -> Shape:
    shape = x.shape[-1:] if normalized_shape is None else as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise Error(f"the input does not end in the shape {shape}")
    return shape


def _channels(x: Value) -> int:
    if x.ndim < 2:
        raise Error("the input must be (batch, channels, ...)")
    return int(x.shape[1])


def _along_channels(vector: Value, x: Value) -> Value:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _per_channel(x: Value, name: str, init: Any) -> Value:
    return _along_channels(layer_param(x, name, (_channels(x),), init), x)
