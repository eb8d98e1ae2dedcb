"""Looking through what merely moves a value, to the value or the number behind it."""

from __future__ import annotations

from graphc.ir import dtypes
from graphc.ir.dims import Dim
from graphc.ops.core import Value
from graphc.ops.creation import Full, Like
from graphc.ops.movement import Broadcast, Reshape, Transpose
from graphc.ops.passing import Cast

_MOST_MOVES = 8  # which keeps a search from every link of a long chain linear


def behind_moves(x: Value) -> Value:
    """Return x before any broadcast, reshape, transpose or cast to a float."""
    for _ in range(_MOST_MOVES):
        is_rounding = isinstance(x.op, Cast) and x.dtype in dtypes.FLOATS
        if not (is_rounding or isinstance(x.op, Broadcast | Reshape | Transpose)):
            break
        (x,) = x.operands
    return x


def literal(x: Value) -> float | None:
    """Return the number that fills x, if it was written as one."""
    op = behind_moves(x).op
    if isinstance(op, Full | Like) and not isinstance(op.fill_value, Dim):
        return op.fill_value
    return None
