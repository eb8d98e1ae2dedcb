"""Maps that pass a number on without arithmetic: a choice, a cast and a copy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.scalar import Call, Element, Scalar
from graphc.ir.types import TensorType
from graphc.ops import promotion
from graphc.ops.core import Value
from graphc.ops.formula import Map
from graphc.ops.operation import operation, values_in


@dataclass(frozen=True)
class Where(Map):
    name, is_linear = "where", True

    def infer(self, condition: TensorType, x1: TensorType, x2: TensorType) -> TensorType:
        self.check_shapes(condition, x1, x2)
        return x1

    def reference(self, condition: np.ndarray, x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
        return np.where(condition, x1, x2)

    def simplified(self, type_: TensorType, condition: Value, x1: Value, x2: Value) -> Any:
        if (is_true := condition.op.uniform_value) is not None:
            return x1 if is_true else x2
        return x1 if x1 is x2 else None

    def vjp(self, slot: int, grad: Value, out: Value, condition: Value, *_: Value) -> Value:
        return where(condition, grad, 0) if slot == 1 else where(condition, 0, grad)

    def lower(self, at: Element) -> Scalar:
        return Call(at.type.dtype, "?", tuple(at.read(slot, at.position) for slot in range(3)))


@dataclass(frozen=True)
class Cast(Map):
    name, is_linear = "astype", True
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, self.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.astype(dtypes.widened(x.dtype), copy=False).astype(self.dtype)

    def simplified(self, type_: TensorType, x: Value) -> Any:
        if not isinstance(x.op, Cast):
            return None
        (source,) = x.operands
        is_lossless = np.can_cast(source.dtype, x.dtype) and source.dtype.itemsize < 8
        # A widened 16-bit float may be an unrounded intermediate, which this cast must round.
        is_exact = is_lossless and source.dtype not in dtypes.HALVES
        return astype(source, self.dtype) if is_exact else None

    def is_free(self, x: TensorType) -> bool:
        """A 16-bit float that is widened is better stored as it was."""
        return x.dtype in dtypes.HALVES and self.dtype == dtypes.FLOAT32

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Value:
        return astype(grad, x.dtype)

    def lower(self, at: Element) -> Scalar:
        x = at.read(0, at.position)
        is_wide_already = x.dtype in dtypes.HALVES and self.dtype == dtypes.FLOAT32
        return x if is_wide_already else Call(self.dtype, "cast", (x,), takes_type=True)


@dataclass(frozen=True)
class Copy(Map):
    """The same numbers, as a node of their own. No gradient flows through it."""

    name = "stop_gradient"

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def simplified(self, type_: TensorType, x: Value, *_: Value) -> Any:
        return x

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> None:
        return None

    def lower(self, at: Element) -> Scalar:
        return at.read(0, at.position)


@operation
def where(condition: Any, x1: Any, x2: Any) -> Value:
    """x1 where `condition` holds, and x2 elsewhere."""
    like, dtype = values_in([condition, x1, x2])[0], promotion.result_type([x1, x2])
    operands = [
        promotion.as_value(condition, like, dtypes.BOOL),
        *(promotion.as_value(x, like, dtype) for x in (x1, x2)),
    ]
    return like.graph.apply(Where(), *promotion.broadcast(operands))


@operation
def astype(x: Value, dtype: Any) -> Value:
    """x, rounded to another type."""
    dtype = dtypes.as_dtype(dtype)
    return x if x.dtype == dtype else x.graph.apply(Cast(dtype), x)


@operation
def stop_gradient(x: Value) -> Value:
    """x, as a constant to `grad`."""
    return x.graph.apply(Copy(), x)


@operation
def identity(x: Value) -> Value:
    """x itself: a second name for it."""
    return x
