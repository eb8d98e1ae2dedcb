"""Turning what users hand us into NumPy arrays of a supported type, losing nothing silently."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dtypes import DType


def as_numbers(data: Any) -> np.ndarray:
    """`data` as an array of real numbers, in whatever type NumPy gives it."""
    try:
        is_foreign = hasattr(data, "__dlpack__") and not hasattr(data, "__array__")
        array = np.from_dlpack(data) if is_foreign else np.asarray(data)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise Error(f"expected an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype != dtypes.BFLOAT16:
        found = repr(data)[:60] if array.ndim == 0 else f"elements of type {array.dtype}"
        raise Error(f"expected real numbers, got {found}")
    return array


def as_host_array(data: Any, dtype: DType | None = None) -> np.ndarray:
    """`data` in `dtype`. By default an array keeps its type, and Python floats become float32."""
    array = as_numbers(data)
    if dtype is None:
        dtype = _natural_dtype(array, is_typed=hasattr(data, "dtype"))
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if dtype not in dtypes.FLOATS and not np.can_cast(array.dtype, dtype):
            changed = converted != array
            if changed.any():
                where = f" at {np.argwhere(changed)[0].tolist()}" if array.ndim else ""
                raise Error(f"{array[changed][0]}{where} cannot be held in {dtype}")
    return converted


def _natural_dtype(array: np.ndarray, is_typed: bool) -> DType:
    native = array.dtype.newbyteorder("=")
    if native.kind == "f" and not is_typed:
        return dtypes.FLOAT32
    if native.kind == "u" and native != dtypes.UINT8:
        return dtypes.INT64
    return dtypes.as_dtype(native)
