"""Binary search."""

from __future__ import annotations

from typing import Any

from graphc.errors import Error, unknown
from graphc.ir import dims, dtypes
from graphc.ops import promotion
from graphc.ops.core import Value
from graphc.ops.creation import full_like
from graphc.ops.elementwise import isnan, minimum
from graphc.ops.indexing import take, take_checked
from graphc.ops.operation import Operand, operation
from graphc.ops.passing import where


@operation
def searchsorted(x1: Any, x2: Any, *, side: str = "left", sorter: Operand = None) -> Value:
    """Where each element of x2 belongs in the ascending vector x1, in which NaN comes last.

    `side` is `left` or `right` of equal elements. `sorter` holds the indices that sort x1.

    >>> edges = graphc.Graph().constant([1, 2, 2, 5])
    >>> graphc.compile(graphc.searchsorted(edges, [2, 9]), on="cpu")().numpy().tolist()
    [1, 4]
    """
    if side not in (sides := ("left", "right")):
        raise unknown("side", side, sides)
    table, keys = promotion.promote([x1, x2])
    if table.ndim != 1:
        raise Error("the sorted array must be a vector; vmap searches several")
    extent = table.shape[0]
    if sorter is not None:
        table = take(table, sorter)
        if table.ndim != 1 or not dims.may_equal(table.shape[0], extent):
            raise Error(f"the sorter must be a vector of {extent} indices")
    # The answer lies from `high - span` to `high`, and each round halves the span. Once a named
    # one has come to 0, the remaining rounds choose between equals, and are simplified away.
    high, span = full_like(keys, extent, dtypes.INT64), extent
    for _ in range(dims.most_bits(extent)):
        middle = high - (span + 1) // 2
        found = take_checked(table, minimum(middle, extent - 1), 0)
        is_beyond = _precedes(found, keys) if side == "left" else ~_precedes(keys, found)
        high, span = where(is_beyond, high, middle), span // 2
    return high


def _precedes(a: Value, b: Value) -> Value:
    return ~((a >= b) | isnan(a)) if a.dtype in dtypes.FLOATS else a < b
