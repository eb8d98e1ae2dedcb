"""Losses and metrics. Classes are on the last axis."""

from __future__ import annotations

import math
from typing import Any

from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.types import Shape, as_integer, same_shape
from graphc.nn.activations import less_maximum, softplus
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.elementwise import clip, exp, isfinite, isinf, log, nextafter, square
from graphc.ops.indexing import checked_index, take_checked
from graphc.ops.operation import Operand, operation
from graphc.ops.passing import stop_gradient, where
from graphc.ops.promotion import as_value
from graphc.ops.reduce import like_float, wide_float


def _reduced(losses: Value, reduction: str, like: Value) -> Value:
    reductions = {"mean": reduce.mean, "sum": reduce.sum, "none": lambda each: each}
    if reduction not in reductions:
        raise unknown("reduction", reduction, reductions)
    return like_float(reductions[reduction](losses), like)


def _weighted_mean(terms: Value, counts: Value, like: Value) -> Value:
    """Divide two sums, and note the divisor, which means over several batches need.

    A mean of nothing is NaN, but its gradient is zero.
    """
    divisor = reduce.sum(counts)
    mean = reduce.sum(terms) / where(divisor == 0, 1, divisor)
    mean = like_float(where(divisor == 0, math.nan, mean), like)
    mean.graph.divisors[mean] = divisor
    return mean


def _is_kept(target: Value, ignore_index: int) -> Value:
    ignored = as_integer(ignore_index, "ignore_index")
    return (target if target.dtype in dtypes.FLOATS else target.astype(dtypes.INT64)) != ignored


def _target(target: Any, like: Value, shape: Shape, dtype: Any = None) -> Value:
    """Check a target's shape. Broadcasting (n, 1) against (n,) would train on the wrong loss."""
    value = as_value(target, like, dtype)
    if not same_shape(value.shape, shape):
        raise Error(f"the target has shape {value.shape}, but must have shape {shape}")
    return value


@operation
def one_hot(indices: Value, num_classes: int, dtype: Any = "float32") -> Value:
    """Encode indices as one-hot vectors on a new last axis. An index out of range is an error."""
    checked = checked_index(indices, num_classes, wraps=False)
    is_class: Value = checked[..., None] == indices.graph.arange(num_classes, dtype=checked.dtype)
    return is_class.astype(dtype)


@operation
def cross_entropy(
    logits: Value,
    target: Any,
    *,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    weight: Operand = None,
) -> Value:
    """Compute the cross entropy of softmax(logits) against class indices or probabilities.

    A target of `ignore_index` counts for nothing, and `weight` has a factor for each class.
    The mean over indices divides by the sum of their weights, and is NaN if that is zero.

    >>> loss = nn.cross_entropy(graphc.Graph().input("logits", (2, 2)), [1, -1], ignore_index=-1)
    >>> round(float(graphc.compile(loss, on="cpu")(logits=[[0, 0], [5, 1]])), 4)  # log 2
    0.6931
    """
    shifted, target = less_maximum(wide_float(logits), -1), as_value(target, logits)
    log_total = log(reduce.sum(exp(shifted), -1, keepdims=True))
    log_p = shifted - log_total
    classes: Any = logits.shape[-1]
    counts = None  # how much each target counts in the mean, unless all count alike
    if weight is not None:
        weight = stop_gradient(as_value(weight, logits, log_p.dtype))
        if not same_shape(weight.shape, (classes,)):
            raise Error(f"weight has shape {weight.shape}, but there are {classes} classes")
        log_p = log_p * weight
    if target.dtype in dtypes.FLOATS:
        if ignore_index is not None:
            raise Error("ignore_index needs class indices, but the target has probabilities")
        weights = _target(target, logits, logits.shape, log_p.dtype)
        # An impossible class that is not wanted counts for nothing.
        unwanted = stop_gradient(where(isfinite(log_p), log_p, 0))
        losses = -reduce.sum(weights * where(weights == 0, unwanted, log_p), -1)
    else:
        target = _target(target, logits, logits.shape[:-1])
        if ignore_index is not None:
            is_kept = _is_kept(target, ignore_index)
            target, counts = where(is_kept, target, 0), is_kept.astype(log_p.dtype)
        # Picked from the logits and not from log_p, so that both sums share a pass.
        picked = reduce.sum(where(one_hot(target, classes, bool), shifted, 0), -1)
        losses = log_total[..., 0] - picked
        if weight is not None:
            own = take_checked(weight, checked_index(target, classes, wraps=False), 0)
            losses, counts = losses * own, own if counts is None else own * counts
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * reduce.mean(log_p, -1)
    if ignore_index is not None:
        losses = where(is_kept, losses, 0)
    if counts is not None and reduction == "mean":
        return _weighted_mean(losses, counts, logits)
    return _reduced(losses, reduction, logits)


@operation
def binary_cross_entropy_with_logits(
    logits: Value, target: Any, *, reduction: str = "mean"
) -> Value:
    """Compute the cross entropy of sigmoid(logits) against targets in [0, 1], at any logit."""
    z = wide_float(logits)
    t = _target(target, z, z.shape, z.dtype)
    # An infinite logit that is right becomes the largest finite one, or the formula has 0 * inf.
    # Unlike a select, that step leaves the VJP no mask to store.
    z = nextafter(z, where(isinf(z) & (t == (z > 0)), 0, z))
    return _reduced(t * softplus(-z) + (1 - t) * softplus(z), reduction, logits)


def _errors(prediction: Value, target: Any) -> Value:
    wide = wide_float(prediction)
    return wide - _target(target, wide, wide.shape, wide.dtype)


@operation
def mse_loss(prediction: Value, target: Any, *, reduction: str = "mean") -> Value:
    """Compute the mean squared error."""
    return _reduced(square(_errors(prediction, target)), reduction, prediction)


@operation
def huber_loss(
    prediction: Value, target: Any, *, reduction: str = "mean", delta: float = 1.0
) -> Value:
    """Compute the Huber loss: half the squared error up to `delta`, and linear beyond."""
    if not delta > 0:
        raise Error(f"delta must be positive, not {delta!r}")
    errors = _errors(prediction, target)
    slopes = clip(errors, -delta, delta)
    return _reduced(slopes * (errors - slopes / 2), reduction, prediction)


@operation
def half_squared_distance(prediction: Value, target: Any, *, reduction: str = "mean") -> Value:
    """Compute half the squared L2 distance of each row from its target. Axis 0 counts the rows."""
    squares = square(_errors(prediction, target))
    return _reduced(reduce.sum(squares, range(1, squares.ndim)) / 2, reduction, prediction)


@operation
def accuracy(logits: Value, target: Any, *, ignore_index: int | None = None) -> Value:
    """Compute the share of rows whose greatest logit is the target's. A lone logit is yes or no."""
    target = as_value(target, logits)
    hits = _hits(logits, target)
    if ignore_index is None:
        return reduce.mean(hits)
    if not same_shape(target.shape, hits.shape):
        raise Error("ignore_index needs class indices, but the target has probabilities")
    is_kept = _is_kept(target, ignore_index)
    return _weighted_mean(wide_float(hits & is_kept), wide_float(is_kept), hits)


def _hits(logits: Value, target: Value) -> Value:
    if same_shape(target.shape, logits.shape) and (logits.ndim < 2 or logits.shape[-1] == 1):
        return (logits > 0) == (target > 0.5)
    if same_shape(target.shape, logits.shape):
        target = reduce.argmax(target, -1)
    elif logits.shape[-1:] == (1,):
        return _hits(logits[..., 0], _target(target, logits, logits.shape[:-1]))
    return reduce.argmax(logits, -1) == _target(target, logits, logits.shape[:-1])
