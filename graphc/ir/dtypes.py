"""The element types. They are NumPy's own dtype objects."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from graphc.errors import unknown

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

INTEGERS = (INT8, UINT8, INT16, INT32, INT64)
HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
ALL = (BOOL, *INTEGERS, *FLOATS)

_BY_NAME = {dtype.name: dtype for dtype in ALL}


def as_dtype(spec: Any) -> DType:
    """Return the dtype that a name, a NumPy type or a Python type stands for."""
    if spec is float:
        return FLOAT32
    name = np.dtype(spec).name if isinstance(spec, type | np.dtype) else spec
    if not isinstance(name, str) or name not in _BY_NAME:
        raise unknown("dtype", name, _BY_NAME)
    return _BY_NAME[name]


def widened(dtype: DType) -> DType:
    """Return the type that arithmetic on `dtype` is done in."""
    return FLOAT32 if dtype in HALVES else dtype


def floating(dtype: DType) -> DType:
    """Return the type of a fractional result computed from `dtype`."""
    return dtype if dtype in FLOATS else FLOAT32


def common(first: DType, *rest: DType) -> DType:
    """Promote types as NumPy does, except that an integer takes the type of any float it meets."""
    floats = {dtype for dtype in (first, *rest) if dtype in FLOATS}
    if not floats:
        return np.result_type(first, *rest)
    if len(floats) == 1:
        return floats.pop()
    return FLOAT64 if FLOAT64 in floats else FLOAT32


def extremes(dtype: DType) -> tuple[Any, Any]:
    """Return the least and the greatest value of `dtype`."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
