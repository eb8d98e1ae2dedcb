"""Turning what users hand us into NumPy arrays of a supported type, losing nothing silently."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dlpack, dtypes
from graphc.ir.dtypes import DType


def as_numbers(data: Any) -> np.ndarray:
    """Return `data` as an array of real numbers, in whatever type NumPy gives it."""
    try:
        array = _on_the_host(data)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise Error(f"expected an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype != dtypes.BFLOAT16:
        found = repr(data)[:60] if array.ndim == 0 else f"elements of type {array.dtype}"
        raise Error(f"expected real numbers, got {found}")
    return array


def as_host_array(data: Any, dtype: DType | None = None) -> np.ndarray:
    """Return `data` in `dtype`. By default arrays keep their type and Python floats are float32."""
    array = as_numbers(data)
    if dtype is None:
        is_typed = hasattr(data, "dtype") or hasattr(data, "__dlpack__")
        dtype = _natural_dtype(array, is_typed)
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


def _on_the_host(data: Any) -> np.ndarray:
    has_dlpack = hasattr(data, "__dlpack__")
    if hasattr(data, "__array__"):
        try:
            return np.asarray(data)
        except TypeError:  # which is how PyTorch and CuPy refuse a GPU's memory, or bfloat16
            if not has_dlpack:
                raise
    if has_dlpack:
        is_here = data.__dlpack_device__() == dlpack.HOST
        return dlpack.take(data, **{} if is_here else {"dl_device": dlpack.HOST}).view()
    if hasattr(data, "__cuda_array_interface__"):
        raise Error("this array is on a GPU: graphc.array(...) takes it from there")
    return np.asarray(data)


def _natural_dtype(array: np.ndarray, is_typed: bool) -> DType:
    native = array.dtype.newbyteorder("=")
    if native.kind == "f" and not is_typed:
        return dtypes.FLOAT32
    if native.kind == "u" and native != dtypes.UINT8:
        return dtypes.INT64
    return dtypes.as_dtype(native)
