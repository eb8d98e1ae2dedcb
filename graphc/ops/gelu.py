"""GELU and its derivative. They are primitives, since as compositions they take twice the work."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import unknown
from graphc.ir.scalar import Call, Element, Scalar
from graphc.ir.types import TensorType
from graphc.ops.core import Value
from graphc.ops.elementwise import exp, sigmoid
from graphc.ops.formula import MODERATE, Map
from graphc.ops.operation import operation
from graphc.ops.reduce import like_float, wide_float

# The approximation of the distribution function is sigmoid(LINEAR x + CUBIC x³).
LINEAR = math.sqrt(8 / math.pi)
CUBIC = 0.044715 * LINEAR
_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)


@dataclass(frozen=True)
class Gelu(Map):
    """GELU of float32 or float64. templates/include/gelu.cuh has its functions."""

    name, cost = "gelu", 2 * MODERATE
    approximate: str

    def infer(self, x: TensorType) -> TensorType:
        if self.approximate not in ("none", "tanh"):
            raise unknown("approximation", self.approximate, ["none", "tanh"])
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(x * self._distribution(x))

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Value:
        return grad * gelu_slope(x, self.approximate)

    def lower(self, at: Element) -> Scalar:
        function = self.name if self.approximate == "none" else f"tanh_{self.name}"
        return Call(at.type.dtype, function, (at.read(0, at.position),))

    def _distribution(self, x: np.ndarray) -> Any:
        if self.approximate == "tanh":
            return 1 / (1 + np.exp(-x * (LINEAR + CUBIC * x * x)))
        from scipy import special  # slow to import, and seldom needed

        return special.ndtr(x)


class GeluSlope(Gelu):
    name = "gelu_slope"

    def reference(self, x: np.ndarray) -> np.ndarray:
        share = self._distribution(x)
        if self.approximate == "tanh":
            return np.asarray(share + x * (share * (1 - share)) * (LINEAR + 3 * CUBIC * x * x))
        return np.asarray(share + x * _PEAK_DENSITY * np.exp(-0.5 * x * x))

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Value:
        if self.approximate == "none":
            return grad * (_PEAK_DENSITY * exp(-0.5 * x * x) * (2 - x * x))
        share, rate = sigmoid(x * (LINEAR + CUBIC * x * x)), LINEAR + 3 * CUBIC * x * x
        bend = 2 * rate + x * ((1 - 2 * share) * rate * rate + 6 * CUBIC * x)
        return grad * (share * (1 - share) * bend)


@operation
def gelu(x: Value, approximate: str = "none") -> Value:
    """x times the normal distribution's CDF, exactly or with `approximate="tanh"`."""
    return like_float(x.graph.apply(Gelu(approximate), wide_float(x)), x)


@operation
def gelu_slope(x: Value, approximate: str = "none") -> Value:
    """The derivative of `gelu`."""
    return like_float(x.graph.apply(GeluSlope(approximate), wide_float(x)), x)
