"""Identities of arithmetic that keep every bit: NaNs, infinities and the sign of zero.

That is why x * 0 and x + 0 are not among them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from graphc.ops.core import Value
from graphc.ops.vocabulary import VOCABULARY


def simplified(name: str, operands: Sequence[Value]) -> Value | None:
    """Return a simpler value for the elementwise function `name` of `operands`, or None."""
    x = operands[0]
    match name, [each.op.uniform_value for each in operands]:
        case ("multiply" | "divide" | "pow", [_, 1]) | ("positive", _):
            return x
        case "multiply", [1, _]:
            return operands[1]
        case "subtract", [_, 0 as zero] if math.copysign(1, zero) > 0:
            return x
        case "logical_and", [_, True]:
            return x
        case "logical_and", [True, _]:
            return operands[1]
        case "bitwise_xor", [_, 0]:
            return x
        case "negative", _ if x.op.name == "negative":
            return x.operands[0]
        case "pow", [_, 2]:
            return cast(Value, VOCABULARY["square"](x))
        case "pow", [_, 0.5]:  # as in NumPy, where (-inf) ** 0.5 is therefore NaN
            return cast(Value, VOCABULARY["sqrt"](x))
        case "divide", [_, float(divisor)] if _has_exact_inverse(divisor):
            return x * (1 / divisor)
    return None


def _has_exact_inverse(number: float) -> bool:
    """Whether it is a power of two that even float16 can invert."""
    fraction, exponent = math.frexp(number)
    return abs(fraction) == 0.5 and abs(exponent - 1) <= 14
