"""`$width` and `4 * $width`: arguments in a model file, and arithmetic on them.

Python's parser reads the arithmetic, and nothing but the operators listed here is carried out.
"""

from __future__ import annotations

import ast
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from graphc.errors import Error, unknown
from graphc.frontends.document import shown

_REFERENCE = re.compile(r"\$(\w+)")
_MOST_LETTERS = 200
_LARGEST = 2**63
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: float(base) ** exponent,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Not: operator.not_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def evaluated(text: str, arguments: Mapping[str, Any]) -> Any:
    """Evaluate a string's `$name` references and arithmetic. One without any is unchanged."""
    if not arguments or not (names := _REFERENCE.findall(text)):
        return text
    for name in names:
        if name not in arguments:
            raise unknown("argument", name, arguments)
    if _REFERENCE.fullmatch(text):
        return arguments[names[0]]
    if len(text) > _MOST_LETTERS:
        raise Error(f"{shown(text)} is longer than the {_MOST_LETTERS} letters of a formula")
    for name in names:
        if not isinstance(arguments[name], int | float):
            raise Error(f"{text!r} needs a number, but ${name} is {shown(arguments[name])}")
    spaced = " ".join(text.split())
    try:
        with warnings.catch_warnings(action="ignore"):
            formula = ast.parse(_REFERENCE.sub(lambda x: f"({arguments[x[1]]!r})", spaced))
        (statement,) = formula.body
        return _value(statement)
    except (SyntaxError, ValueError):
        raise Error(f"{text!r} is not arithmetic on numbers and arguments") from None
    except ZeroDivisionError:
        raise Error(f"{text!r} divides by zero") from None
    except OverflowError:
        raise Error(f"{text!r} is too large") from None


def _value(node: ast.AST) -> Any:
    operands: list[ast.expr]
    match node:
        case ast.Expr(inner):
            return _value(inner)
        case ast.Constant(int() | float() as number):
            return number
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            function, operands = _OPERATORS.get(type(op)), [left, right]
        case ast.UnaryOp(sign, operand):
            function, operands = _OPERATORS.get(type(sign)), [operand]
        case _:
            function = None
    if function is None or isinstance(result := function(*map(_value, operands)), complex):
        raise ValueError
    if abs(result) >= _LARGEST:
        raise OverflowError
    # So that `$width / 4` and `2 ** $level` can be sizes.
    return int(result) if isinstance(result, float) and result.is_integer() else result
