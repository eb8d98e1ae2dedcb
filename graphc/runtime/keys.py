"""The subscripts of an `Array` that select contiguous memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphc.errors import Error


def is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _is_plain_slice(item: Any) -> bool:
    if not isinstance(item, slice):
        return False
    parts = item.start, item.stop, item.step
    return all(x is None or is_integer(x) for x in parts) and item.step in (None, 1)


def wrapped(index: Any, axis: int, extent: int) -> int:
    if not -extent <= index < extent:
        raise Error(f"index {index} is outside axis {axis}, of size {extent}")
    return int(index) % extent


def contiguous_window(
    shape: tuple[int, ...], key: tuple[Any, ...]
) -> tuple[int, tuple[int, ...]] | None:
    """Return the first element and the shape that integers, and then perhaps one slice, select."""
    if len(key) > len(shape):
        return None
    start = 0
    for axis, (item, extent) in enumerate(zip(key, shape, strict=False)):
        stride = math.prod(shape[axis + 1 :])
        if is_integer(item):
            start += wrapped(item, axis, extent) * stride
        elif _is_plain_slice(item) and axis == len(key) - 1:
            rows = range(extent)[item]
            return start + rows.start * stride, (len(rows), *shape[axis + 1 :])
        else:
            return None
    return start, shape[len(key) :]
