"""GELU that is written with erf, tanh or a sigmoid."""

from __future__ import annotations

import math
from collections.abc import Iterator

from graphc.ops.core import Value
from graphc.ops.gelu import CUBIC, LINEAR, gelu
from graphc.patterns.numbers import Polynomial, is_close, polynomial, unwidened

_HALF_X_AND_HALF_XF: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
# By the function f: the approximation, f's argument in powers of x, and GELU in powers of x and f.
_FORMS: dict[str, tuple[str, Polynomial, Polynomial]] = {
    "erf": ("none", {(1,): math.sqrt(0.5)}, _HALF_X_AND_HALF_XF),
    "tanh": ("tanh", {(1,): LINEAR / 2, (3,): CUBIC / 2}, _HALF_X_AND_HALF_XF),
    "sigmoid": ("tanh", {(1,): LINEAR, (3,): CUBIC}, {(1, 1): 1.0}),
}
_ARITHMETIC = "add", "multiply", "divide", "square", "pow"
_DEEPEST = 4


def as_gelu(y: Value) -> Value | None:
    for f in (each for each in _terms(y, _DEEPEST) if each.op.name in _FORMS):
        approximate, argument, whole = _FORMS[f.op.name]
        for x in _terms(f.operands[0], _DEEPEST):
            is_argument = is_close(polynomial(f.operands[0], [x]), argument, f.dtype)
            if is_argument and is_close(polynomial(y, [x, f]), whole, y.dtype):
                return gelu(x.astype(y.dtype), approximate)
    return None


def _terms(x: Value, depth: int) -> Iterator[Value]:
    """Yield x, and what a few steps of arithmetic make it from."""
    yield (x := unwidened(x))
    for operand in x.operands if depth and x.op.name in _ARITHMETIC else ():
        yield from _terms(operand, depth - 1)
