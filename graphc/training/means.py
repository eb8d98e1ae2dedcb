"""Means over batches. A batch counts by its rows, or by the divisor of its own weighted mean."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from graphc.ops.core import Value
from graphc.ops.passing import where
from graphc.ops.slicing import stack


def with_divisor(value: Value) -> Value:
    """Return the output that `weighed` takes apart: `value`, and its divisor if it has one."""
    if (divisor := value.graph.divisors.get(value)) is None:
        return value
    with value.graph.building(value.site):
        return stack([where(divisor == 0, 0, value.astype(divisor.dtype)), divisor])


def weighed(value: Value, rows: int, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `value` in each of some batches of so many rows, and how much each one counts."""
    flat = outputs.astype(np.float64).ravel()
    if value in value.graph.divisors:
        return flat[0::2], flat[1::2]
    return flat, np.full(len(flat), float(rows))


def ratio(totals: Iterable[float], weights: Iterable[float]) -> float:
    """Divide two sums. The mean of nothing is NaN."""
    return sum(totals) / weight if (weight := sum(weights)) else math.nan
