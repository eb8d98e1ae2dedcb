"""How names, types, numbers and operators are written in C."""

from __future__ import annotations

import itertools
import math
import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dtypes import DType

_STORAGE_TYPES = {
    dtypes.BOOL: "bool",
    dtypes.INT8: "int8_t",
    dtypes.UINT8: "uint8_t",
    dtypes.INT16: "int16_t",
    dtypes.INT32: "int",
    dtypes.INT64: "int64_t",
    dtypes.FLOAT16: "gc::float16",
    dtypes.BFLOAT16: "gc::bfloat16",
    dtypes.FLOAT32: "float",
    dtypes.FLOAT64: "double",
}
_UNARY, _CHOICE = 1, 7
_PRECEDENCE = {
    **dict.fromkeys(["*", "/", "%"], 2),
    **dict.fromkeys(["+", "-"], 3),
    **dict.fromkeys(["<", "<=", ">", ">=", "==", "!="], 4),
    "&&": 5,
    "||": 6,
}
_LONGEST_IDENTIFIER = 40


class Text(NamedTuple):
    """A C expression, and how loosely its outermost operator binds."""

    code: str
    precedence: int = 0

    def within(self, precedence: int) -> str:
        return self.code if self.precedence <= precedence else f"({self.code})"


def storage_type(dtype: DType) -> str:
    return _STORAGE_TYPES[dtype]


def register_type(dtype: DType) -> str:
    return _STORAGE_TYPES[dtypes.widened(dtype)]


def literal(value: Any, dtype: DType) -> Text:
    dtype = dtypes.widened(dtype)
    if dtype == dtypes.BOOL:
        return Text("true" if value else "false")
    if dtype in dtypes.INTEGERS:
        # C reads -128 as the negation of 128, which the type may not hold.
        is_least = value < 0 and value == np.iinfo(dtype).min
        digits = f"{value + 1} - 1" if is_least else str(value)
        is_bare = dtype == dtypes.INT32 and not is_least
        return Text(digits, _UNARY) if is_bare else Text(f"{storage_type(dtype)}({digits})")
    if math.isfinite(value):
        return Text(f"{dtype.type(value)!s}{'f' if dtype == dtypes.FLOAT32 else ''}", _UNARY)
    name = "gc::nan" if math.isnan(value) else "gc::infinity" if value > 0 else "-gc::infinity"
    return Text(name, _UNARY) if dtype == dtypes.FLOAT32 else Text(f"double({name})")


def operator(symbol: str, *operands: Text) -> Text:
    """Bracketed so that C keeps our order of operations, which decides the rounding."""
    if symbol == "?":
        condition, yes, no = (operand.within(_CHOICE - 1) for operand in operands)
        return Text(f"{condition} ? {yes} : {no}", _CHOICE)
    if len(operands) == 1:
        return Text(symbol + operands[0].within(0), _UNARY)
    rank = _PRECEDENCE[symbol]
    left = operands[0].within(rank - 1 if rank == _PRECEDENCE["=="] else rank)
    return Text(f"{left} {symbol} {operands[1].within(rank - 1)}", rank)


def call(function: str, *operands: Text) -> Text:
    return Text(f"{function}({', '.join(operand.code for operand in operands)})")


def identifier(label: str) -> str:
    """The lower-case letters and digits of a label: no name can alter the code around it.

    Callers add a suffix, which keeps the result clear of keywords and macros.
    """
    plain = unicodedata.normalize("NFKD", label).encode("ascii", "ignore").decode().lower()
    words = "_".join(re.findall("[a-z0-9]+", plain))[:_LONGEST_IDENTIFIER].rstrip("_")
    return words if words[:1].isalpha() else f"node_{words}".rstrip("_")


def unique_name(label: str, suffix: str, taken: set[str]) -> str:
    """An identifier that is not among the `taken`, which it joins."""
    names = (f"{identifier(label)}{n if n > 1 else ''}_{suffix}" for n in itertools.count(1))
    taken.add(name := next(name for name in names if name not in taken))
    return name
