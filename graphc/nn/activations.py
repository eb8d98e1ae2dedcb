"""Activations that are compositions. 16-bit inputs are computed in float32 and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphc.errors import unknown
from graphc.ir.types import Axes
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.elementwise import exp, expm1, isfinite, log, logaddexp, relu, sigmoid, tanh
from graphc.ops.gelu import gelu
from graphc.ops.operation import operation
from graphc.ops.passing import identity, stop_gradient, where
from graphc.ops.reduce import like_float, wide_float


@operation
def silu(x: Value) -> Value:
    """Apply SiLU (swish): x times sigmoid(x)."""
    wide = wide_float(x)
    return like_float(wide * sigmoid(wide), x)


@operation
def softplus(x: Value) -> Value:
    """Compute log(1 + exp(x)), without overflow."""
    return logaddexp(x, 0)


@operation
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    """Return x where it is positive, else `negative_slope` times x."""
    return where(x > 0, x, x * negative_slope)


@operation
def elu(x: Value, alpha: float = 1.0) -> Value:
    """Return x where it is positive, else alpha (exp(x) - 1)."""
    # The inner choice keeps an overflow in the unused branch out of the gradient.
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


def less_maximum(x: Value, axis: Axes) -> Value:
    """Subtract the maximum, which keeps exp finite and changes no softmax nor its gradient."""
    wide = wide_float(x)
    return wide - stop_gradient(reduce.peak(wide, axis))


@operation
def softmax(x: Value, axis: Axes = -1) -> Value:
    """Compute exp(x), scaled to sum to 1 along an axis.

    >>> graphc.compile(nn.softmax(graphc.Graph().input("x", (2,))), on="cpu")(x=[7, 7]).numpy()
    array([0.5, 0.5], dtype=float32)
    """
    powers = exp(less_maximum(x, axis))
    return like_float(powers * (1 / reduce.sum(powers, axis, keepdims=True)), x)


@operation
def log_softmax(x: Value, axis: Axes = -1) -> Value:
    """Compute the logarithm of `softmax`, without underflow."""
    shifted = less_maximum(x, axis)
    return like_float(shifted - log(reduce.sum(exp(shifted), axis, keepdims=True)), x)


@operation
def logsumexp(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Compute log(sum(exp(x))), without overflow. A term of -inf gets no gradient."""
    wide = wide_float(x)
    peak = reduce.peak(wide, axis)
    shift = stop_gradient(where(isfinite(peak), peak, 0))
    total = reduce.sum(exp(wide - shift), axis, keepdims=keepdims)
    peak, shift = peak.reshape(total.shape), shift.reshape(total.shape)
    # The terms that are +inf share the gradient, as they do the maximum's.
    return like_float(where(peak == math.inf, peak, log(total) + shift), x)


_BY_NAME: dict[str, Callable[[Value], Value]] = {
    function.__name__: function
    for function in (
        *(relu, sigmoid, tanh, gelu, silu, softplus, leaky_relu, elu),
        *(softmax, log_softmax, identity),
    )
}


def as_activation(spec: Any) -> Callable[[Value], Value]:
    """Return the activation that `spec` stands for: a name, a function, or None for identity."""
    if spec is None or callable(spec):
        return spec or identity
    if not isinstance(spec, str) or spec not in _BY_NAME:
        raise unknown("activation", spec, _BY_NAME)
    return _BY_NAME[spec]
