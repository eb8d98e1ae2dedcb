"""Evenly spaced points, and grids of them."""

from __future__ import annotations

from typing import Any

from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.types import as_size
from graphc.ops import promotion
from graphc.ops.core import Builder, Value
from graphc.ops.elementwise import floor, maximum
from graphc.ops.movement import reshape
from graphc.ops.operation import operation, values_in
from graphc.ops.passing import where


@operation
def linspace(
    graph: Builder,
    start: Any,
    stop: Any,
    num: Any = 50,
    *,
    dtype: Any = None,
    endpoint: bool = True,
) -> Value:
    """`num` evenly spaced numbers from `start` to `stop`. Those may be arrays, or values."""
    if isinstance(count := as_size(num), int) and count < 0:
        raise Error(f"num must be at least 0, not {count}")
    if dtype is None:
        dtype = dtypes.floating(promotion.result_type([start, stop]))
    position = graph.arange(count, dtype=dtypes.FLOAT64)
    ends = (promotion.as_value(each, position, dtypes.FLOAT64) for each in (start, stop))
    first, last = promotion.broadcast(list(ends))
    position = reshape(position, (count, *[1] * first.ndim))
    steps = maximum(graph.constant(count - bool(endpoint), dtypes.FLOAT64), 1)
    points = where(position == steps, last, position * ((last - first) / steps) + first)
    return (floor(points) if dtypes.as_dtype(dtype) in dtypes.INTEGERS else points).astype(dtype)


@operation
def broadcast_arrays(*arrays: Any) -> list[Value]:
    """The arrays, each repeated to fill the shape that they broadcast to."""
    return promotion.broadcast(_as_values(arrays))


@operation
def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Value]:
    """Each vector, repeated along an axis for each other one. `xy` exchanges the first two axes.

    >>> g = graphc.Graph()
    >>> [x.shape for x in graphc.meshgrid(g.arange(2), g.arange(3), indexing="ij")]
    [(2, 3), (2, 3)]
    """
    if indexing not in (kinds := ("xy", "ij")):
        raise unknown("indexing", indexing, kinds)
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    pairs = zip(_as_values(arrays), axes, strict=True)
    return promotion.broadcast([reshape(x, (x.size, *[1] * (len(axes) - n - 1))) for x, n in pairs])


def _as_values(arrays: tuple[Any, ...]) -> list[Value]:
    """Make values of constants, without bringing them to one type."""
    if any(values_in(x) for x in arrays if isinstance(x, list | tuple)):
        raise Error("give the arrays one by one, not as a list")
    return [promotion.as_value(x, values_in(arrays)[0]) for x in arrays]
