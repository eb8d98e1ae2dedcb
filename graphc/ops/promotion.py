"""Bringing operands, Python numbers and NumPy arrays among them, to one type and shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dims import Dim
from graphc.ir.dtypes import DType
from graphc.ir.host import as_host_array, as_numbers
from graphc.ir.types import broadcast_shapes
from graphc.ops.core import Value
from graphc.ops.movement import broadcast_to
from graphc.ops.operation import values_in


def result_type(operands: Sequence[Any]) -> DType:
    """Return NumPy's result type, except that nothing becomes float64 unasked."""
    declared = [x.dtype for x in operands if isinstance(x, Value)]
    if any(dtype in dtypes.FLOATS for dtype in declared):
        return dtypes.common(*declared)
    has_python_integer = False
    for constant in operands:
        if type(constant) in (int, Dim):
            has_python_integer = True
        elif not isinstance(constant, Value):
            dtype = as_host_array(constant).dtype
            declared.append(dtypes.FLOAT32 if dtype == dtypes.FLOAT64 else dtype)
    dtype = dtypes.common(*declared or [dtypes.BOOL])
    return dtypes.INT64 if has_python_integer and dtype == dtypes.BOOL else dtype


def as_value(x: Any, like: Value, dtype: DType | None = None) -> Value:
    """Return x as a value in the graph of `like`, and in `dtype` if one is given."""
    if not isinstance(x, Value):
        return like.graph.constant(as_numbers(x) != 0 if dtype == dtypes.BOOL else x, dtype)
    if x.graph is not like.graph:
        raise Error("the operands belong to different graphs")
    return x if dtype is None else x.astype(dtype)


def promote(operands: Sequence[Any], dtype: DType | None = None) -> list[Value]:
    """Return `operands`, at least one of them a value, as values of one type."""
    dtype = result_type(operands) if dtype is None else dtype
    like = values_in(operands)[0]
    return [as_value(x, like, dtype) for x in operands]


def broadcast(values: Sequence[Value]) -> list[Value]:
    shape = broadcast_shapes(*(x.shape for x in values))
    return [broadcast_to(x, shape) for x in values]
