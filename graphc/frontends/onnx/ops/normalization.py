"""Softmax and norms. As in our own layers, 16-bit inputs are computed in float32."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from graphc.frontends.axes import along_axis, moments, positions
from graphc.frontends.onnx import modes
from graphc.frontends.onnx.ops.shapes import flatten, pad_axis
from graphc.frontends.onnx.table import TRANSLATIONS, OnnxNode, translates
from graphc.frontends.onnx.tensors import as_dtype
from graphc.ir.types import Axes, as_axis
from graphc.nn import activations
from graphc.ops import reduce, slicing
from graphc.ops.core import Value
from graphc.ops.creation import State
from graphc.ops.elementwise import exp, log1p, rsqrt, sqrt, square
from graphc.ops.movement import Reshape
from graphc.ops.passing import stop_gradient, where
from graphc.ops.reduce import like_float, wide_float


def _over_classes(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    """Make a softmax-like op's translation. Before opset 13, axes from `axis` on count as one."""

    def translation(x: Value, *, node: OnnxNode, axis: int | None = None) -> Value:
        along = as_axis((-1 if node.opset >= 13 else 1) if axis is None else axis, x.ndim)
        if x.size == 0:
            return x
        if node.opset >= 13 or along == x.ndim - 1:
            return function(x, along)
        return function(flatten(x, axis=along), 1).reshape(x.shape)

    return translation


def _log_softmax(x: Value, axis: int) -> Value:
    """Compute log-softmax with log1p, since the standard wants even log(1 - 1e-8) right."""
    shifted = wide_float(x) - stop_gradient(reduce.peak(wide_float(x), axis))
    peaks = (shifted == 0).astype(shifted.dtype)
    others, ties = (reduce.sum(each, axis, keepdims=True) for each in (exp(shifted) - peaks, peaks))
    return like_float(shifted - log1p(others + (ties - 1)), x)


def _hardmax(x: Value, axis: int) -> Any:
    return (positions(x, axis) == reduce.argmax(x, axis, keepdims=True)).astype(x.dtype)


TRANSLATIONS.update(
    Softmax=_over_classes(activations.softmax),
    LogSoftmax=_over_classes(_log_softmax),
    Hardmax=_over_classes(_hardmax),
)


@translates("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    mean, variance = moments(x, range(as_axis(axis, x.ndim), x.ndim))
    inverse, stashed = rsqrt(variance + epsilon), as_dtype(stash_type)
    y = (wide_float(x) - mean) * inverse * scale
    y = like_float(y if bias is None else y + bias, x)
    return y, mean.astype(stashed), inverse.astype(stashed)


@translates("RMSNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    wide, axes = wide_float(x), range(as_axis(axis, x.ndim), x.ndim)
    inverse = rsqrt(reduce.mean(square(wide), axes, keepdims=True) + epsilon)
    return like_float(wide * inverse * scale, scale)


@translates("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    shape, x = x.shape, _in_groups(x)
    mean, variance = moments(x, range(2, x.ndim))
    y = (wide_float(x) - mean) * rsqrt(variance + epsilon)
    return like_float(y * along_axis(scale, 1, x) + along_axis(bias, 1, x), x).reshape(shape)


def _in_groups(x: Value) -> Value:
    """Part the channels and pixels that PyTorch's group norm merges, so channels can stay last."""
    if not isinstance(x.op, Reshape) or x.ndim != 3 or (image := x.operands[0]).ndim < 3:
        return x
    (batch, channels, *space), groups = image.shape, x.shape[1]
    is_known = isinstance(channels, int) and isinstance(groups, int) and groups > 0
    if not is_known or batch != x.shape[0] or int(channels) % int(groups):
        return x
    return image.reshape(batch, groups, channels // groups, *space)


@translates("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Value, ...]:
    stored, running = (mean, variance), list[Value]()
    for each in stored:
        _keep_from_optimizers(each)
    if training_mode:
        mean, variance = (each.reshape(-1) for each in moments(x, (0, *range(2, x.ndim))))
        pairs = zip(stored, (mean, variance), strict=True)
        running = [like_float(old * momentum + new * (1 - momentum), old) for old, new in pairs]
    gain = along_axis(rsqrt(wide_float(variance) + epsilon) * scale, 1, x)
    y = (wide_float(x) - along_axis(mean, 1, x)) * gain + along_axis(bias, 1, x)
    x.graph.cautions.add(modes.BATCH_STATISTICS if training_mode else modes.FROZEN_NORM, y.node)
    return like_float(y, x), *running


def _keep_from_optimizers(statistic: Value) -> None:
    if isinstance(op := statistic.op, State):
        variables = statistic.graph.variables
        variables[op.key] = dataclasses.replace(variables[op.key], trainable=False)


@translates("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide = wide_float(x)
    total = reduce.sum(abs(wide) if p == 1 else square(wide), axis, keepdims=True)
    total = where(total == 0, 1, total)
    return like_float(wide / (total if p == 1 else sqrt(total)), x)


@translates("MeanVarianceNormalization")
def standardize(x: Value, *, axes: Axes = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    """Standardize x. The body in older opsets has a root with no gradient at zero variance."""
    mean, variance = moments(x, axes or None)
    return like_float((wide_float(x) - mean) / (sqrt(variance) + epsilon), x)


@translates("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    squares = pad_axis(square(wide_float(x)), 1, (size - 1) // 2, size // 2)
    total: Any = sum(slicing.narrow(squares, 1, start, x.shape[1]) for start in range(size))
    return like_float(x / (bias + alpha / size * total) ** beta, x)
