"""Elementwise functions on named sizes, whose results are exact sizes again.

A boolean is a size that is 0 or 1, so even a comparison needs no guess.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graphc.ir import dims
from graphc.ir.dims import Dim, Size, is_positive, positive_part, smaller


@dataclass(frozen=True)
class Ratio:
    """An exact quotient of sizes: a float on its way to being rounded, as in `int(height / 16)`."""

    top: Size
    bottom: Size

    def __float__(self) -> float:
        return int(self.top) / int(self.bottom)


class Inexpressible(Exception):
    """Raised when a result cannot be expressed as a size."""


def apply(name: str, *operands: Any) -> Any:
    exact = list(map(_exact, operands))
    if not any(isinstance(each, Ratio) for each in exact) and name in _ON_SIZES:
        return _ON_SIZES[name](*exact)
    if name in _ON_RATIOS:
        return _ON_RATIOS[name](*(x if isinstance(x, Ratio) else Ratio(x, 1) for x in exact))
    raise Inexpressible


def names_in(element: Any) -> set[str]:
    if isinstance(element, Ratio):
        return dims.names_in(element.top) | dims.names_in(element.bottom)
    return dims.names_in(element) if isinstance(element, Dim) else set()


def _exact(number: Any) -> Size | Ratio:
    if isinstance(number, Dim | Ratio):
        return number
    if not isinstance(number, float) or number.is_integer():
        return int(number)
    # Only with few bits, as in 0.25, is the product with a size free of rounding.
    if not (number * 256).is_integer():
        raise Inexpressible
    return Ratio(*number.as_integer_ratio())


def _less(a: Size, b: Size) -> Size:
    return is_positive(b - a)


def _differ(a: Size, b: Size) -> Size:
    return _less(a, b) + _less(b, a)


def _same(x: Any) -> Any:
    return x


def _truncated(x: Ratio) -> Size:
    return positive_part(x.top) // x.bottom - positive_part(-x.top) // x.bottom


def _over(top: Size, bottom: Size) -> Ratio:
    if positive_part(bottom) != bottom:
        raise Inexpressible
    return Ratio(top, bottom)


_ON_SIZES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["floor", "ceil", "trunc", "round"], _same),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "negative": operator.neg,
    "abs": lambda x: positive_part(x) + positive_part(-x),
    "relu": positive_part,
    "minimum": smaller,
    "maximum": lambda a, b: b + positive_part(a - b),
    "less": _less,
    "greater": lambda a, b: _less(b, a),
    "less_equal": lambda a, b: 1 - _less(b, a),
    "greater_equal": lambda a, b: 1 - _less(a, b),
    "not_equal": _differ,
    "equal": lambda a, b: 1 - _differ(a, b),
    "logical_not": lambda x: 1 - x,
    "logical_and": operator.mul,
    "logical_or": lambda a, b: a + b - a * b,
    "logical_xor": _differ,
    "where": lambda holds, a, b: b + holds * (a - b),
}

_ON_RATIOS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: Ratio(a.top * b.bottom + b.top * a.bottom, a.bottom * b.bottom),
    "multiply": lambda a, b: Ratio(a.top * b.top, a.bottom * b.bottom),
    "divide": lambda a, b: _over(a.top * b.bottom, a.bottom * b.top),
    "floor": lambda x: x.top // x.bottom,
    "ceil": lambda x: (x.top + x.bottom - 1) // x.bottom,
    "trunc": _truncated,
}
