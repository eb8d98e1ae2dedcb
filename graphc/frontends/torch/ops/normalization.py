"""Softmax and norms, kept whole. As in our own layers, 16-bit inputs are computed in float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.frontends.axes import along_axis, moments
from graphc.frontends.torch.ops.shapes import at_least_1d
from graphc.frontends.torch.table import AtenCall, translates
from graphc.frontends.torch.tensors import traced
from graphc.ir.dims import Size
from graphc.ir.types import product
from graphc.nn.activations import log_softmax, softmax
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.elementwise import rsqrt
from graphc.ops.passing import where
from graphc.ops.reduce import wide_float


@translates("_softmax")
def _softmax(x: Value, axis: int, _: bool) -> Value:
    return softmax(at_least_1d(wide_float(x)), axis).reshape(x.shape)


@translates("_safe_softmax")
def _safe_softmax(x: Value, axis: int, _: Any) -> Value:
    is_void = reduce.all(at_least_1d(x) == -float("inf"), axis, keepdims=True)
    return where(is_void, 0, _softmax(where(is_void, 0, x), axis, False)).reshape(x.shape)


@translates("_log_softmax")
def _log_softmax(x: Value, axis: int, _: bool) -> Value:
    return log_softmax(at_least_1d(wide_float(x)), axis).reshape(x.shape)


@translates("_softmax_backward_data")
def softmax_backward(grad: Value, y: Value, axis: int, _: Any) -> Value:
    g, p = (at_least_1d(wide_float(each)) for each in (grad, y))
    return (p * (g - reduce.sum(g * p, axis, keepdims=True))).reshape(y.shape)


def _affine(y: Value, weight: Value | None, bias: Value | None) -> Value:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _per_channel(vector: Value | None, x: Value) -> Any:
    return None if vector is None else along_axis(wide_float(vector), 1, x)


def _through_moments(grad: Value, standard: Value, axes: Any) -> Value:
    """Return the gradient of x, over the inverse deviation, from that of its `standard` form."""
    mean, slope = (reduce.mean(each, axes, keepdims=True) for each in (grad, grad * standard))
    return grad - mean - standard * slope


def _asked(mask: Sequence[bool], *grads: Value) -> list[Value | None]:
    return [grad if is_asked else None for grad, is_asked in zip(grads, mask, strict=True)]


@translates("native_layer_norm")
def layer_norm(x: Value, shape: Sequence[Size], weight: Any, bias: Any, eps: float) -> list[Value]:
    mean, variance = moments(x, range(-len(shape), 0))
    inverse = rsqrt(variance + eps)
    return [_affine((wide_float(x) - mean) * inverse, weight, bias), mean, inverse]


@translates("native_layer_norm_backward")
def layer_norm_backward(
    grad: Value,
    x: Value,
    shape: Sequence[Size],
    mean: Value,
    inverse: Value,
    weight: Value | None,
    bias: Value | None,
    mask: Sequence[bool],
) -> list[Value | None]:
    grad, standard = wide_float(grad), (wide_float(x) - mean) * inverse
    dx = inverse * _through_moments(_affine(grad, weight, None), standard, range(-len(shape), 0))
    rows = range(x.ndim - len(shape))
    return _asked(mask, dx, reduce.sum(grad * standard, rows), reduce.sum(grad, rows))


def _in_groups(x: Value, groups: int) -> Value:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])


@translates("native_group_norm")
def group_norm(x: Value, weight: Any, bias: Any, *sizes_and_eps: Any) -> list[Value]:
    batch, _, _, groups, eps = sizes_and_eps
    grouped = _in_groups(wide_float(x), groups)
    mean, variance = moments(grouped, range(2, grouped.ndim))
    inverse = rsqrt(variance + eps)
    standard = ((grouped - mean) * inverse).reshape(x.shape)
    y = _affine(standard, _per_channel(weight, x), _per_channel(bias, x))
    return [y, mean.reshape(batch, groups), inverse.reshape(batch, groups)]


@translates("native_group_norm_backward")
def group_norm_backward(
    grad: Value, x: Value, mean: Value, inverse: Value, weight: Any, *sizes_and_mask: Any
) -> list[Value | None]:
    batch, _, _, groups, mask = sizes_and_mask
    mean, inverse = (each.reshape(batch, groups, *[1] * (x.ndim - 1)) for each in (mean, inverse))
    grad, standard = wide_float(grad), (_in_groups(wide_float(x), groups) - mean) * inverse
    scaled = _in_groups(_affine(grad, _per_channel(weight, x), None), groups)
    dx = inverse * _through_moments(scaled, standard, range(2, standard.ndim))
    sums = (
        reduce.sum(each, _all_but_channels(x)) for each in (grad * standard.reshape(x.shape), grad)
    )
    return _asked(mask, dx.reshape(x.shape), *sums)


def _all_but_channels(x: Value) -> tuple[int, ...]:
    return 0, *range(2, x.ndim)


@translates("_native_batch_norm_legit_functional")
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Any,
    running_variance: Any,
    is_training: bool,
    momentum: float,
    eps: float,
    *,
    call: AtenCall,
) -> list[Value | None]:
    """Give the result, the mean and the inverse deviation, and the new running statistics."""
    mean, variance = running = running_mean, running_variance
    if is_training:
        mean, variance = (each.reshape(x.shape[1]) for each in moments(x, _all_but_channels(x)))
    if is_training and running_mean is not None:
        count = call.operand(product([x.shape[axis] for axis in _all_but_channels(x)]), mean.dtype)
        pairs = zip(running, (mean, variance * (count / (count - 1))), strict=True)
        running = tuple((1 - momentum) * wide_float(old) + momentum * new for old, new in pairs)
    inverse = rsqrt(wide_float(variance) + eps)
    gain = _per_channel(_affine(inverse, weight, None), x)
    y = _affine(wide_float(x) - _per_channel(mean, x), gain, _per_channel(bias, x))
    is_saved = (
        call.symbols.shape(traced(call.node)[1]) == mean.shape
    )  # on the CPU, only in training
    return [y, *((mean, inverse) if is_saved else (None, None)), *running]


@translates("_native_batch_norm_legit.no_stats")
def _without_running_statistics(
    x: Value, weight: Any, bias: Any, *rest: Any, call: AtenCall
) -> Any:
    return batch_norm(x, weight, bias, None, None, *rest, call=call)[:3]


@translates("_native_batch_norm_legit_no_training")
def _with_running_statistics(*arguments: Any, call: AtenCall) -> Any:
    x, weight, bias, mean, variance, momentum, eps = arguments
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps, call=call)[:3]


@translates("native_batch_norm_backward")
def batch_norm_backward(
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Any,
    running_variance: Any,
    mean: Value,
    inverse: Value,
    is_training: bool,
    eps: float,
    mask: Sequence[bool],
) -> list[Value | None]:
    if not is_training:
        mean, inverse = running_mean, rsqrt(wide_float(running_variance) + eps)
    grad, centred, axes = (
        wide_float(grad),
        wide_float(x) - _per_channel(mean, x),
        _all_but_channels(x),
    )
    of_weight, of_bias = reduce.sum(grad * centred, axes) * inverse, reduce.sum(grad, axes)
    if is_training:
        share = 1 / x.graph.constant(product([x.shape[axis] for axis in axes]), grad.dtype)
        slope = _per_channel(of_weight * inverse * share, x)
        grad = grad - _per_channel(of_bias * share, x) - centred * slope
    return _asked(mask, grad * _per_channel(_affine(inverse, weight, None), x), of_weight, of_bias)
