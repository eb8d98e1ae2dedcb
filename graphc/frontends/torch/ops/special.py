"""Special functions that are compositions of ours."""

from __future__ import annotations

import math

from graphc.errors import Error
from graphc.frontends.torch.ops.arithmetic import composite, elementwise
from graphc.frontends.torch.ops.pullback import pullback
from graphc.frontends.torch.table import translates
from graphc.ir import dtypes
from graphc.ops.core import Value
from graphc.ops.creation import ones_like
from graphc.ops.elementwise import erf, exp, log, maximum, minimum, sqrt
from graphc.ops.gamma import digamma, lgamma
from graphc.ops.passing import stop_gradient, where

_TAIL = 3.0  # from here on 1 - erf(x) cancels, and Laplace's continued fraction converges fast
_DEPTH = 30
_NEWTON_STEPS = 4

elementwise("lgamma prims::lgamma", lgamma)
elementwise("digamma prims::digamma", digamma)


@translates("polygamma")
def polygamma(order: int, x: Value) -> Value | None:
    if order > 1:
        raise Error("graphc has only the digamma function and its first derivative")
    x = x.astype(dtypes.FLOAT64)
    return pullback(digamma, x, ones_like(x)) if order else digamma(x)


def _scaled_tail(x: Value) -> Value:
    """Return exp(x²) erfc(x), for x beyond `_TAIL`."""
    fraction = x = maximum(x, _TAIL)
    for level in range(_DEPTH, 0, -1):
        fraction = x + (level / 2) / fraction
    return 1 / (math.sqrt(math.pi) * fraction)


def _erfc(x: Value) -> Value:
    x = x.astype(dtypes.FLOAT64)
    return where(x > _TAIL, exp(-x * x) * _scaled_tail(x), 1 - erf(x))


composite("erfc prims::erfc")(_erfc)


@composite("special_erfcx prims::erfcx")
def _erfcx(x: Value) -> Value:
    x = x.astype(dtypes.FLOAT64)
    near = minimum(x, _TAIL)
    return where(x > _TAIL, _scaled_tail(x), exp(near * near) * (1 - erf(near)))


def _inverse_erfc(tail: Value) -> Value:
    """Solve erfc(x) = tail, in (0, 1]: Winitzki's estimate, then Newton's method on the log."""
    a, logarithm = 0.147, log(tail * (2 - tail))
    middle = 2 / (math.pi * a) + logarithm / 2
    x = stop_gradient(sqrt(maximum(sqrt(middle * middle - logarithm / a) - middle, 0)))
    for _ in range(_NEWTON_STEPS):
        now = _erfc(x)
        x = x + log(now / tail) * now * exp(x * x) * (math.sqrt(math.pi) / 2)
    return where(tail == 0, math.inf, x)


@composite("erfinv prims::erf_inv")
def _erfinv(y: Value) -> Value:
    y = y.astype(dtypes.FLOAT64)
    root = _inverse_erfc(1 - abs(y))
    near_zero = math.sqrt(math.pi) / 2 * y * (1 + math.pi / 12 * y * y)
    return where(abs(y) < 1e-4, near_zero, where(y < 0, -root, root))


@composite("special_ndtri prims::ndtri")
def _normal_quantile(p: Value) -> Value:
    p = p.astype(dtypes.FLOAT64)
    root = math.sqrt(2) * _inverse_erfc(2 * where(p < 0.5, p, 1 - p))
    return where(p < 0.5, -root, root)
