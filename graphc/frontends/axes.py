"""Vectors and statistics along axes, in the broadcastable shapes that both importers need."""

from __future__ import annotations

from graphc.ir.types import Axes
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.elementwise import square
from graphc.ops.reduce import wide_float


def along_axis(vector: Value, axis: int, x: Value) -> Value:
    """Reshape a vector to broadcast against x along `axis`, which is counted from the front."""
    return vector.reshape(vector.size, *[1] * (x.ndim - axis - 1))


def positions(x: Value, axis: int) -> Value:
    """Return each element's coordinate along an axis, in a shape that broadcasts against x."""
    return along_axis(x.graph.arange(x.shape[axis]), axis, x)


def moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """Return the mean and the variance, in two passes: E[x²] - E[x]² would cancel."""
    mean = reduce.mean(wide_float(x), axes, keepdims=True)
    return mean, reduce.mean(square(wide_float(x) - mean), axes, keepdims=True)
