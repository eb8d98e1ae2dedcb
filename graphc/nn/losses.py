"""Losses and metrics. Classes lie on the last axis."""

from __future__ import annotations

from typing import Any

from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.types import Shape, same_shape
from graphc.nn.activations import log_softmax, softplus
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.elementwise import isfinite, isinf, nextafter, square
from graphc.ops.indexing import checked_index
from graphc.ops.operation import operation
from graphc.ops.passing import stop_gradient, where
from graphc.ops.promotion import as_value
from graphc.ops.reduce import like_float, wide_float


def _reduced(losses: Value, reduction: str, like: Value) -> Value:
    reductions = {"mean": reduce.mean, "sum": reduce.sum, "none": lambda each: each}
    if reduction not in reductions:
        raise unknown("reduction", reduction, reductions)
    return like_float(reductions[reduction](losses), like)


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
    logits: Value, target: Any, *, reduction: str = "mean", label_smoothing: float = 0.0
) -> Value:
    """Compute the cross entropy of softmax(logits) against class indices or probabilities.

    >>> loss = nn.cross_entropy(graphc.Graph().input("logits", (1, 2)), [1])
    >>> round(float(graphc.compile(loss, on="cpu")(logits=[[0, 0]])), 4)  # log 2
    0.6931
    """
    log_p, target = log_softmax(wide_float(logits)), as_value(target, logits)
    if target.dtype in dtypes.FLOATS:
        weights = _target(target, logits, logits.shape, log_p.dtype)
        # An impossible class that is not wanted counts for nothing.
        unwanted = stop_gradient(where(isfinite(log_p), log_p, 0))
        terms = weights * where(weights == 0, unwanted, log_p)
    else:
        classes: Any = logits.shape[-1]
        terms = where(one_hot(_target(target, logits, logits.shape[:-1]), classes, bool), log_p, 0)
    losses = -reduce.sum(terms, -1)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * reduce.mean(log_p, -1)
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


def _squared_errors(prediction: Value, target: Any) -> Value:
    wide = wide_float(prediction)
    return square(wide - _target(target, wide, wide.shape, wide.dtype))


@operation
def mse_loss(prediction: Value, target: Any, *, reduction: str = "mean") -> Value:
    """Compute the mean squared error."""
    return _reduced(_squared_errors(prediction, target), reduction, prediction)


@operation
def half_squared_distance(prediction: Value, target: Any, *, reduction: str = "mean") -> Value:
    """Compute half the squared L2 distance of each row from its target. Axis 0 counts the rows."""
    squares = _squared_errors(prediction, target)
    return _reduced(reduce.sum(squares, range(1, squares.ndim)) / 2, reduction, prediction)


@operation
def accuracy(logits: Value, target: Any) -> Value:
    """Compute the share of rows whose greatest logit is the target's. A lone logit is yes or no."""
    target = as_value(target, logits)
    if same_shape(target.shape, logits.shape) and (logits.ndim < 2 or logits.shape[-1] == 1):
        return reduce.mean((logits > 0) == (target > 0.5))
    if same_shape(target.shape, logits.shape):
        target = reduce.argmax(target, -1)
    elif logits.shape[-1:] == (1,):
        return accuracy(logits[..., 0], _target(target, logits, logits.shape[:-1]))
    return reduce.mean(reduce.argmax(logits, -1) == _target(target, logits, logits.shape[:-1]))
