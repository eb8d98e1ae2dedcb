"""PyTorch's symbolic numbers, which are SymPy expressions, as our sizes and values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import sympy
import torch

from graphc.errors import Error
from graphc.ir import dims, dtypes
from graphc.ir.dims import Size
from graphc.ops import elementwise
from graphc.ops.core import Builder, Value

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def _larger(a: Size, b: Size) -> Size:
    return b + dims.positive_part(a - b)


# Both tables go by the names of SymPy's and PyTorch's classes. Two or more arguments are folded.
_OF_SIZES: dict[str, Callable[[Any, Any], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": _larger,
    "Min": dims.smaller,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}
_OF_VALUES: dict[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": elementwise.maximum,
    "Min": elementwise.minimum,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), lambda a, b: a.astype(dtypes.FLOAT64) / b),
    "ToFloat": lambda x: x.astype(dtypes.FLOAT64),
    "OpaqueUnaryFn_sqrt": lambda x: elementwise.sqrt(x.astype(dtypes.FLOAT64)),
}


class Symbols:
    """What each symbol stands for: a size, or else a number that is an input of the graph."""

    def __init__(self, graph: Builder, known: Mapping[sympy.Symbol, Size | Value]) -> None:
        self._graph, self._known = graph, known
        self._sizes: dict[sympy.Expr, Size] = {}

    def translate(self, number: Any) -> Any:
        """Return a symbolic number as a size if it can be one, and else as a value."""
        if not isinstance(number, SYMBOLIC):
            return number
        expression = number.node.expr
        if not expression.free_symbols:
            return number.node.pytype(expression)
        try:
            return self._size(expression)
        except Error:
            return self._value(expression)

    def shape(self, tensor: torch.Tensor) -> tuple[Size, ...]:
        return tuple(x if isinstance(x, int) else self._size(x.node.expr) for x in tensor.shape)

    def _size(self, x: sympy.Expr) -> Size:
        if x not in self._sizes:
            self._sizes[x] = self._new_size(x)
        return self._sizes[x]

    def _new_size(self, x: sympy.Expr) -> Size:
        kind = type(x).__name__
        if x.is_Integer:
            return int(x)
        if x in self._known and not isinstance(size := self._known[x], Value):
            return size
        if kind in _OF_SIZES:
            return functools.reduce(_OF_SIZES[kind], map(self._size, x.args))
        if kind in ("Pow", "PowByNatural") and x.args[1].is_Integer and x.args[1] > 0:
            return functools.reduce(operator.mul, [self._size(x.args[0])] * int(x.args[1]))
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
            top, bottom = self._ratio(x.args[0])
            return (top + (bottom - 1) * (kind == "CeilToInt")) // bottom
        raise Error(f"graphc cannot compute the size {x} before a call")

    def _ratio(self, x: sympy.Expr) -> tuple[Size, Size]:
        """Return a float that is exactly a quotient of sizes as those."""
        kind = type(x).__name__
        if kind == "ToFloat":
            return self._size(x.args[0]), 1
        if kind == "IntTrueDiv":
            return self._size(x.args[0]), self._size(x.args[1])
        if x.is_Float and x > 0 and (exact := Fraction(float(x))).denominator <= 1 << 10:
            return exact.as_integer_ratio()
        if kind in ("Mul", "FloatTrueDiv") and len(x.args) == 2:
            (a, b), (c, d) = map(self._ratio, x.args)
            return (a * c, b * d) if kind == "Mul" else (a * d, b * c)
        return self._size(x), 1

    def _value(self, x: sympy.Expr) -> Value:
        if x.is_Number:
            return self._graph.constant(
                *(int(x), "int64") if x.is_Integer else (float(x), "float64")
            )
        if x in self._known:
            known = self._known[x]
            return known if isinstance(known, Value) else self._graph.constant(known, "int64")
        if (function := _OF_VALUES.get(type(x).__name__)) is None:
            raise Error(f"graphc cannot compute the number {x} before a call")
        first, *rest = map(self._value, x.args)
        return functools.reduce(function, rest, first) if rest else function(first)
