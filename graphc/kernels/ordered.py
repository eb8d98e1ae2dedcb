"""Sums in a fixed order with NumPy, for the references of batch-invariant ops.

BLAS and `np.sum` choose their order by the shape and the strides.
"""

from __future__ import annotations

import numpy as np

from graphc.ir import dtypes


def ordered_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return a @ b, for floats in float64."""
    if a.dtype not in dtypes.FLOATS:
        return np.asarray(a @ b)
    total, b = np.zeros((*a.shape[:-1], b.shape[-1])), np.ascontiguousarray(b, np.float64)
    for k in range(a.shape[-1]):
        total += a[..., k, None].astype(np.float64) * b[..., None, k, :]
    return total


def ordered_reduce(function: np.ufunc, x: np.ndarray, axis: int) -> np.ndarray:
    """Reduce one axis in float64. It stays, with size 1."""
    return np.asarray(function.accumulate(x, axis, np.float64).take([-1], axis))
