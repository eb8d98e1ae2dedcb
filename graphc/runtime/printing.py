"""An `Array`'s values as NumPy prints them, downloading little more than is shown."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

_MOST_AT_ONCE = 1 << 14  # elements, which take about as long to download as one


def values_text(array: Any, **options: Any) -> str:
    """Return `np.array2string` of an `Array`, under NumPy's present print options."""
    printing = np.get_printoptions()
    if array.size <= printing["threshold"]:
        return np.array2string(array.numpy(), **options)
    return np.array2string(_edges(array, printing["edgeitems"]), threshold=0, **options)


def _edges(array: Any, count: int, key: tuple[int, ...] = ()) -> np.ndarray:
    """Return `array[key]`, with each axis cut to `count` items at each end and one for the dots."""
    shape, split = array.shape[len(key) :], array.spread.split
    kept = [sorted({*range(n)[: count + 1], *range(n)[max(n - count, 0) :]}) for n in shape]
    if math.prod(shape) <= _MOST_AT_ONCE and (split is None or len(key) > split.axis):
        return array[key].numpy()[np.ix_(*kept)]
    return np.stack([_edges(array, count, (*key, index)) for index in kept[0]])
