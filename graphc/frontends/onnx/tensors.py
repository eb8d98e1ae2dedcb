"""ONNX's element types and tensors, as NumPy's."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dtypes import DType

_CODES = {dtype: helper.np_dtype_to_tensor_dtype(dtype) for dtype in dtypes.ALL}
DTYPES: dict[int, DType] = {code: dtype for dtype, code in _CODES.items()}


def type_name(code: int) -> str:
    is_defined = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if is_defined else f"number {code}"


def as_dtype(code: int) -> DType:
    if code not in DTYPES:
        raise Error(f"the type {type_name(code)} is not supported")
    return DTYPES[code]


def code_of(dtype: DType) -> int:
    return _CODES[dtype]


def as_array(tensor: TensorProto | SparseTensorProto, model: Path | None) -> np.ndarray:
    """Read a tensor as a dense array. External data is looked for beside the file `model`."""
    if isinstance(tensor, SparseTensorProto):
        values, indices = as_array(tensor.values, model), as_array(tensor.indices, model)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.flat[
            indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        ] = values
        return dense
    try:
        dtype = as_dtype(tensor.data_type)
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        return _external(entries, dtype, tuple(tensor.dims), model)
    except (Error, OSError, ValueError) as error:
        raise Error(f"the tensor {tensor.name!r} cannot be read: {error}") from None


def _external(
    entries: dict[str, str], dtype: DType, shape: tuple[int, ...], model: Path | None
) -> np.ndarray:
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    if model is None:
        raise Error(f"its data is in {location!r}, so the model must be given by its path")
    path = _beside(model, location)
    nbytes = dtype.itemsize * int(np.prod(shape, dtype=object))
    if int(entries.get("length", nbytes)) != nbytes:
        raise Error(f"its shape takes {nbytes} bytes, but its length is {entries['length']}")
    if not path.is_file():
        raise Error(f"its data is in {location!r}, which is not a file in the model's folder")
    if not 0 <= offset <= offset + nbytes <= path.stat().st_size:
        raise Error(f"{location!r} ends before byte {offset + nbytes}")
    return np.fromfile(path, np.uint8, nbytes, offset=offset).view(dtype).reshape(shape)


def _beside(model: Path, location: str) -> Path:
    """Locate external data, which must lie beside the model, or beside the file it links to."""
    relative = Path(os.path.normpath(location))
    path = Path(os.path.realpath(model.parent / relative))
    is_inside = path.is_relative_to(model.parent.resolve()) or path.parent == model.resolve().parent
    if relative.is_absolute() or ".." in relative.parts or not is_inside:
        raise Error(f"its data is in {location!r}, outside the model's folder")
    return path
