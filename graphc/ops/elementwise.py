"""Elementwise functions: each with its NumPy reference, its types and its derivatives.

A derivative takes the result's gradient g, the result y, and the operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from graphc.ir import dtypes
from graphc.ops.core import Value
from graphc.ops.formula import COSTLY, MODERATE, Domain, Unary, binary, unary
from graphc.ops.literals import literal
from graphc.ops.operation import operation
from graphc.ops.passing import stop_gradient, where

ANY, NUMBERS, FLOATS = Domain.ANY, Domain.NUMBERS, Domain.FLOATS
_Binary: TypeAlias = Callable[[Any, Any], Value]


def _special(name: str, reference: Any, derivative: Any, cost: int = COSTLY) -> Unary:
    return unary(name, reference, FLOATS, derivative, cost=cost)


def _comparison(name: str, reference: Any, symbol: str, domain: Domain = ANY) -> _Binary:
    return binary(name, reference, domain, symbol=symbol, is_predicate=True)


def _erf(x: np.ndarray) -> Any:
    from scipy import special  # slow to import, and seldom needed

    return special.erf(x)


def _power(base: np.ndarray, exponent: np.ndarray) -> Any:
    if base.dtype in dtypes.FLOATS:
        return np.power(base, exponent)
    # NumPy raises for a negative power of an integer. A kernel cannot, so both truncate.
    inverse = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))


def _nextafter(start: np.ndarray, toward: np.ndarray) -> Any:
    # Between two zeros C gives the second. For float16, only some versions of NumPy do.
    return np.where(start == toward, toward, np.nextafter(start, toward))


def _winner_takes(g: Value, wins: Value, ties: Value) -> Value:
    return where(wins, g, where(ties, g / 2, 0))


def _share(a: Value, b: Value) -> Value:
    """Return exp(a) / (exp(a) + exp(b)): 0 if a is -inf, and a half if both are +inf."""
    if any(math.isfinite(number) for number in map(literal, (a, b)) if number is not None):
        return sigmoid(a - b)
    return sigmoid(where(isinf(a) & (a == b), minimum(stop_gradient(a), 0), a - b))


def _over_norm(x: Value, norm: Value) -> Value:
    return where(norm == 0, 0, x / where(norm == 0, 1, norm))


# Derivatives refer to these before they are defined.
sign: Unary
log: Unary
cos: Unary
cosh: Unary
sigmoid: Unary
isinf: Unary
minimum: _Binary

# fmt: off
add = binary("add", np.add, ANY, lambda g, y, a, b: g, lambda g, y, a, b: g, symbol="+")
subtract = binary("subtract", np.subtract, NUMBERS,
                  lambda g, y, a, b: g, lambda g, y, a, b: -g, symbol="-")
multiply = binary("multiply", np.multiply, ANY,
                  lambda g, y, a, b: g * b, lambda g, y, a, b: g * a, symbol="*")
divide = binary("divide", np.divide, FLOATS,
                lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y,
                symbol="/", cost=MODERATE)
floor_divide = binary("floor_divide", np.floor_divide, NUMBERS, cost=COSTLY)
remainder = binary("remainder", np.remainder, NUMBERS,
                   lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b), cost=COSTLY)
pow = binary("pow", _power, NUMBERS,
             lambda g, y, a, b: g * b * a ** where(b == 0, 0, b - 1),
             lambda g, y, a, b: g * y * log(where(a == 0, 1, a)), cost=COSTLY)
maximum = binary("maximum", np.maximum, ANY,
                 lambda g, y, a, b: _winner_takes(g, a > b, a == b),
                 lambda g, y, a, b: _winner_takes(g, b > a, a == b))
minimum = binary("minimum", np.minimum, ANY,
                 lambda g, y, a, b: _winner_takes(g, a < b, a == b),
                 lambda g, y, a, b: _winner_takes(g, b < a, a == b))
atan2 = binary("atan2", np.arctan2, FLOATS,
               lambda g, y, a, b: g * b / (a * a + b * b),
               lambda g, y, a, b: -g * a / (a * a + b * b), cost=COSTLY)
hypot = binary("hypot", np.hypot, FLOATS,
               lambda g, y, a, b: g * _over_norm(a, y), lambda g, y, a, b: g * _over_norm(b, y),
               cost=COSTLY)
logaddexp = binary("logaddexp", np.logaddexp, FLOATS,
                   lambda g, y, a, b: g * _share(a, b), lambda g, y, a, b: g * _share(b, a),
                   cost=COSTLY)
copysign = binary("copysign", np.copysign, FLOATS, lambda g, y, a, b: g * sign(a) * sign(y))
nextafter = binary("nextafter", _nextafter, FLOATS, lambda g, y, a, b: g,
                   cost=MODERATE, takes_type=True)
# fmt: on

positive = unary("positive", np.positive, NUMBERS, lambda g, y, x: g, symbol="+")
negative = unary("negative", np.negative, NUMBERS, lambda g, y, x: -g, symbol="-")
abs = unary("abs", np.abs, ANY, lambda g, y, x: g * sign(x))
square = unary("square", np.square, NUMBERS, lambda g, y, x: g * (2 * x))
relu = unary("relu", lambda x: np.maximum(x, 0), NUMBERS, lambda g, y, x: where(y > 0, g, 0))
sign = unary("sign", np.sign, NUMBERS)
ceil = unary("ceil", np.ceil, NUMBERS)
floor = unary("floor", np.floor, NUMBERS)
round = unary("round", np.round, NUMBERS)
trunc = unary("trunc", np.trunc, NUMBERS)

reciprocal = _special("reciprocal", np.reciprocal, lambda g, y, x: -g * y * y, MODERATE)
sqrt = _special("sqrt", np.sqrt, lambda g, y, x: g / (2 * y), MODERATE)
rsqrt = _special("rsqrt", lambda x: 1 / np.sqrt(x), lambda g, y, x: g * -0.5 * y * y * y, MODERATE)
exp = _special("exp", np.exp, lambda g, y, x: g * y, MODERATE)
expm1 = _special("expm1", np.expm1, lambda g, y, x: g * exp(x))
log = _special("log", np.log, lambda g, y, x: g / x)
log1p = _special("log1p", np.log1p, lambda g, y, x: g / (1 + x))
log2 = _special("log2", np.log2, lambda g, y, x: g / (x * math.log(2)))
log10 = _special("log10", np.log10, lambda g, y, x: g / (x * math.log(10)))
sin = _special("sin", np.sin, lambda g, y, x: g * cos(x))
cos = _special("cos", np.cos, lambda g, y, x: -g * sin(x))
tan = _special("tan", np.tan, lambda g, y, x: g * (1 + y * y))
asin = _special("asin", np.arcsin, lambda g, y, x: g * rsqrt((1 - x) * (1 + x)))
acos = _special("acos", np.arccos, lambda g, y, x: -g * rsqrt((1 - x) * (1 + x)))
atan = _special("atan", np.arctan, lambda g, y, x: g / (1 + x * x))
sinh = _special("sinh", np.sinh, lambda g, y, x: g * cosh(x))
cosh = _special("cosh", np.cosh, lambda g, y, x: g * sinh(x))
tanh = _special("tanh", np.tanh, lambda g, y, x: g * (1 - y * y))
asinh = _special("asinh", np.arcsinh, lambda g, y, x: g / hypot(x, 1))
acosh = _special("acosh", np.arccosh, lambda g, y, x: g * rsqrt(x - 1) * rsqrt(x + 1))
atanh = _special("atanh", np.arctanh, lambda g, y, x: g / ((1 - x) * (1 + x)))
erf = _special("erf", _erf, lambda g, y, x: g * exp(-x * x) * (2 / math.sqrt(math.pi)))
sigmoid = _special("sigmoid", lambda x: 1 / (1 + np.exp(-x)), lambda g, y, x: g * (y * (1 - y)))

equal = _comparison("equal", np.equal, "==")
not_equal = _comparison("not_equal", np.not_equal, "!=")
less = _comparison("less", np.less, "<")
less_equal = _comparison("less_equal", np.less_equal, "<=")
greater = _comparison("greater", np.greater, ">")
greater_equal = _comparison("greater_equal", np.greater_equal, ">=")
logical_and = _comparison("logical_and", np.logical_and, "&&", Domain.TRUTHS)
logical_or = _comparison("logical_or", np.logical_or, "||", Domain.TRUTHS)
logical_xor = _comparison("logical_xor", np.logical_xor, "!=", Domain.TRUTHS)
logical_not = unary("logical_not", np.logical_not, Domain.TRUTHS, symbol="!", is_predicate=True)
isfinite = unary("isfinite", np.isfinite, FLOATS, is_predicate=True)
isinf = unary("isinf", np.isinf, FLOATS, is_predicate=True)
isnan = unary("isnan", np.isnan, FLOATS, is_predicate=True)
signbit = unary("signbit", np.signbit, FLOATS, is_predicate=True)

bitwise_and = binary("bitwise_and", np.bitwise_and, Domain.BITS)
bitwise_or = binary("bitwise_or", np.bitwise_or, Domain.BITS)
bitwise_xor = binary("bitwise_xor", np.bitwise_xor, Domain.BITS)
bitwise_invert = unary("bitwise_invert", np.invert, Domain.BITS)
bitwise_left_shift = binary("bitwise_left_shift", np.left_shift, Domain.INTEGERS)
bitwise_right_shift = binary("bitwise_right_shift", np.right_shift, Domain.INTEGERS)

# The docstrings of those whose names do not say all.
_MEANINGS: dict[Callable[..., Value], str] = {
    divide: "x1 / x2. A quotient of integers is float32.",
    floor_divide: "x1 / x2, rounded down.",
    remainder: "What `floor_divide` leaves over, with the sign of x2.",
    pow: "x1 to the power of x2. A negative power of an integer is truncated.",
    maximum: "The larger of x1 and x2, or NaN if either is. At a tie they share the gradient.",
    minimum: "The smaller of x1 and x2, or NaN if either is. At a tie they share the gradient.",
    atan2: "The angle of the point (x2, x1), in radians from -π to π.",
    hypot: "sqrt(x1² + x2²), without overflow on the way.",
    logaddexp: "log(exp(x1) + exp(x2)), without overflow on the way.",
    copysign: "The magnitude of x1, with the sign of x2.",
    nextafter: "The float that follows x1 in the direction of x2.",
    positive: "+x, which is x.",
    negative: "-x.",
    relu: "max(x, 0). Its gradient at 0 is 0.",
    sign: "-1, 0 or 1, as x is negative, zero or positive.",
    round: "The nearest whole number. A half goes to the even one.",
    trunc: "x, rounded toward zero to a whole number.",
    rsqrt: "1 / sqrt(x).",
    expm1: "exp(x) - 1, accurate near 0.",
    log: "The natural logarithm.",
    log1p: "log(1 + x), accurate near 0.",
    erf: "Gauss's error function.",
    sigmoid: "The logistic function, 1 / (1 + exp(-x)).",
    signbit: "Whether the sign bit of x is set, as it is in -0.0.",
    bitwise_right_shift: "x1 >> x2, which keeps the sign.",
}
for _function, _meaning in _MEANINGS.items():
    _function.__doc__ = _meaning


@operation
def clip(x: Value, min: Any = None, max: Any = None) -> Value:
    """x, held between `min` and `max`. Either may be absent.

    >>> x = graphc.Graph().constant([-2, 1, 5])
    >>> graphc.compile(graphc.clip(x, 0, 3), on="cpu")().numpy().tolist()
    [0, 1, 3]
    """
    low, high = dtypes.extremes(x.dtype)
    if min is not None and not (type(min) is int and min <= low):
        x = maximum(x, min)
    if max is not None and not (type(max) is int and max >= high):
        x = minimum(x, max)
    return x
