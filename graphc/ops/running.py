"""Running products, and differences of neighbours."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from graphc.ir import dims, dtypes
from graphc.ir.types import as_axis, as_count, with_axis
from graphc.ops import promotion, slicing
from graphc.ops.core import Value
from graphc.ops.creation import full_like
from graphc.ops.movement import broadcast_to
from graphc.ops.operation import Operand, operation
from graphc.ops.reduce import accumulated


@operation
def cumulative_prod(
    x: Value, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Value:
    """Running products along an axis, which only a vector may leave out.

    They are multiplied as a tree, so the product of any run of neighbours must not overflow.
    """
    products = functools.partial(prefix_scan, operator.mul, 1)
    return accumulated(products, 1, x, axis, dtype, include_initial)


def prefix_scan(join: Callable[[Value, Value], Value], identity: Any, x: Value, axis: int) -> Value:
    """Hillis and Steele's scan: each round doubles the run that an element has joined.

    Nothing is undone, so a product's gradients are right at zeros. A round beyond the end of a
    named axis joins only the identity, and is simplified away.
    """
    extent = x.shape[axis]
    for shift in (1 << power for power in range(dims.most_bits(extent - 1))):
        earlier = slicing.narrow(x, axis, 0, dims.positive_part(extent - shift))
        x = join(x, slicing.overlay(full_like(x, identity), earlier, axis, shift))
    return x


@operation
def diff(
    x: Value, n: int = 1, axis: int = -1, *, prepend: Operand = None, append: Operand = None
) -> Value:
    """Each element less the one before it, `n` times over. Of booleans, whether they differ.

    `prepend` and `append` are joined to x first.
    """
    axis = as_axis(axis, x.ndim)
    if as_count(n, "n", 0) == 0:
        return x
    parts = promotion.promote([part for part in (prepend, x, append) if part is not None])
    edge = with_axis(x.shape, axis, 1)
    x = slicing.concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        count = dims.positive_part(x.shape[axis] - 1)
        earlier, later = (slicing.narrow(x, axis, start, count) for start in (0, 1))
        x = later != earlier if x.dtype == dtypes.BOOL else later - earlier
    return x
