"""Elementwise ops: arithmetic, logic, casts and activations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphc.frontends.onnx.folding import folded
from graphc.frontends.onnx.table import TRANSLATIONS, choice, translates
from graphc.frontends.onnx.tensors import as_dtype
from graphc.ir import dtypes
from graphc.nn import activations
from graphc.ops import elementwise
from graphc.ops.core import Value
from graphc.ops.passing import where
from graphc.ops.vocabulary import VOCABULARY

_NAMESAKES = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Expm1 Floor Greater IsNaN
    Less Log Log1p MatMul Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh Where
"""
_RENAMED = {
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "bitwise_invert",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Clip": "clip",
    "Elu": "elu",
    "Gelu": "gelu",
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Sub": "subtract",
    "Xor": "logical_xor",
}
TRANSLATIONS.update({op_type: VOCABULARY[op_type.lower()] for op_type in _NAMESAKES.split()})
TRANSLATIONS.update({op_type: VOCABULARY[name] for op_type, name in _RENAMED.items()})


def _variadic(combine: Callable[[Any, Any], Value]) -> Callable[..., Value]:
    return lambda *operands: functools.reduce(combine, operands)


TRANSLATIONS.update(
    Max=_variadic(elementwise.maximum),
    Min=_variadic(elementwise.minimum),
    Sum=_variadic(elementwise.add),
    Mean=lambda *operands: functools.reduce(elementwise.add, operands) / len(operands),
    Identity=lambda x: x,
    PRelu=lambda x, slope: where(x < 0, x * slope, x),
)


@translates("Div")
def divide(a: Value, b: Value) -> Any:
    """Divide, rounding a quotient of integers toward zero."""
    if a.dtype in dtypes.FLOATS:
        return a / b
    if isinstance(divisor := folded(b), np.ndarray) and (divisor > 0).all():
        # Of a named size this is a short formula, in which the second half is mostly known.
        return elementwise.relu(a) // b + (elementwise.minimum(a, 0) + (b - 1)) // b
    return a // b + (((a < 0) != (b < 0)) & (a % b != 0))


@translates("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Any:
    if not fmod:
        return a % b
    if a.dtype in dtypes.FLOATS:
        return elementwise.copysign(abs(a) % abs(b), a)
    return a - divide(a, b) * b


@translates("Pow")
def power(base: Value, exponent: Value) -> Value:
    is_mixed = base.dtype not in dtypes.FLOATS and exponent.dtype in dtypes.FLOATS
    wide = base.astype(dtypes.FLOAT64) if is_mixed else base
    return elementwise.pow(wide, exponent).astype(base.dtype)


@translates("BitShift")
def bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    shifts = {"LEFT": elementwise.bitwise_left_shift, "RIGHT": elementwise.bitwise_right_shift}
    return choice("direction", direction, shifts)(x, amount)


@translates("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return elementwise.isinf(x) & where(x < 0, bool(detect_negative), bool(detect_positive))


@translates("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """Cast x to the type `to`. `saturate` and `round_mode` concern only 8-bit floats."""
    return x.astype(as_dtype(to))


@translates("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.astype(like.dtype)


@translates("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@translates("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return elementwise.clip(x * alpha + beta, 0, 1)
