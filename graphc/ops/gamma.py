"""The logarithm of the gamma function, and its derivative."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphc.ops.core import Value
from graphc.ops.elementwise import log, reciprocal, round, tan
from graphc.ops.formula import COSTLY, Domain, unary
from graphc.ops.passing import where
from graphc.ops.reduce import like_float, wide_float

_SERIES = 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12  # Bernoulli's B₂ₖ / 2k
_SHIFT = 10  # from here on, those terms are enough for float64


def _reference(x: np.ndarray) -> Any:
    from scipy import special  # slow to import, and seldom needed

    # Unlike C, SciPy overflows at subnormal numbers, and keeps the sign of -inf.
    finite = np.where(np.abs(x) < 1e-30, -np.log(np.abs(x)), special.gammaln(x))
    return np.where(np.isinf(x), np.inf, finite)


def digamma(x: Value) -> Value:
    """Return ψ(x), as a composition, so that it has derivatives of every order itself."""
    wide = wide_float(x)
    is_negative = wide < 0
    z = where(is_negative, 1 - wide, wide)
    # ψ(w) ≈ log w - 1 / 2w - Σ B₂ₖ / (2k w²ᵏ) for a large w, and ψ(z) = ψ(z + 1) - 1 / z.
    inverse, series = reciprocal(z + _SHIFT), x.graph.zeros((), z.dtype)
    for coefficient in reversed(_SERIES):
        series = (series + coefficient) * (inverse * inverse)
    psi = log(z + _SHIFT) - inverse / 2 - series
    for step in reversed(range(_SHIFT)):
        psi = psi - reciprocal(z + step)
    # ψ(x) = ψ(1 - x) - π / tan πx. Whole periods come off first, which is exact.
    fraction = where(is_negative, wide - round(wide), 0.25)
    return like_float(where(is_negative, psi - math.pi / tan(math.pi * fraction), psi), x)


lgamma = unary("lgamma", _reference, Domain.FLOATS, lambda g, y, x: g * digamma(x), cost=COSTLY)
lgamma.__doc__ = "The logarithm of the gamma function's magnitude."
