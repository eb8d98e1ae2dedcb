"""Ops without operands: inputs, state and constants."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dims, dtypes
from graphc.ir.dims import Dim, Size
from graphc.ir.dtypes import DType
from graphc.ir.host import as_host_array
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Coordinate, Element, Literal, Scalar
from graphc.ir.sharding import Partition, Split
from graphc.ir.types import Shape, ShapeLike, TensorType, as_shape, as_size
from graphc.ops.core import Builder, Value
from graphc.ops.operation import operation


@dataclass(frozen=True)
class _Supplied(Op):
    kind = Kind.STORED
    key: str
    shape: Shape
    dtype: DType

    def infer(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


class Input(_Supplied):
    name = "input"


class State(_Supplied):
    """The value that a param, or other state, had when the call began."""

    name = "param"


@dataclass(frozen=True)
class Transformed(_Supplied):
    """A value that params alone decide, which is kept between calls. Its key is a digest of how."""

    name = "transformed"
    params: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Constant(Op):
    name, kind = "constant", Kind.STORED
    value: np.ndarray

    @property
    def arguments(self) -> dict[str, Any]:
        return {"value": self.value, "dtype": self.value.dtype}

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(self.value.tobytes(), digest_size=16).hexdigest()

    def infer(self) -> TensorType:
        return TensorType(self.value.shape, self.value.dtype)

    def reference(self) -> np.ndarray:
        return self.value

    def __str__(self) -> str:
        return f"constant[{self.infer()}, {self.digest}]"


@dataclass(frozen=True)
class Full(Op):
    name, kind, is_broadcast = "full", Kind.VIEW, True
    shape: Shape
    fill_value: bool | int | float | Dim
    dtype: DType

    @property
    def uniform_value(self) -> Any:
        return self.fill_value

    def infer(self) -> TensorType:
        if not isinstance(self.fill_value, Dim):
            as_host_array(self.fill_value, self.dtype)
        return TensorType(as_shape(self.shape), self.dtype)

    def reference(self) -> np.ndarray:
        return np.broadcast_to(as_host_array(self.fill_value, self.dtype), self.infer().extents)

    def lower(self, at: Element) -> Scalar:
        return Literal(self.dtype, as_host_array(self.fill_value, self.dtype).item())


@dataclass(frozen=True)
class Iota(Op):
    name, kind = "arange", Kind.VIEW
    stop: Size
    dtype: DType

    def infer(self) -> TensorType:
        return TensorType(as_shape(self.stop), self.dtype)

    def reference(self) -> np.ndarray:
        return np.arange(int(self.stop), dtype=self.dtype)

    def lower(self, at: Element) -> Scalar:
        return Coordinate(self.dtype, at.position[0])


@dataclass(frozen=True)
class IsTraining(Op):
    """A placeholder for `compile`'s `training`, which replaces it with a constant."""

    name, kind = "is_training", Kind.VIEW

    def infer(self) -> TensorType:
        return TensorType((), dtypes.BOOL)


@dataclass(frozen=True)
class Like(Op):
    """An array of one number, in its operand's shape. It becomes `Full` once the graph is sharded.

    Until then it follows its operand's split. It also keeps the operand alive, so that a program
    of gradients alone still refuses sizes at which the loss has no meaning.
    """

    name, kind = "full_like", Kind.VIEW
    is_broadcast = is_hint = True
    fill_value: bool | int | float | Dim
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, self.dtype)

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> None:
        return None

    def shard(self, slot: int, split: Split, x: TensorType) -> Partition:
        return Partition((split,), split)

    def batch(self, length: Size) -> Op:
        return self

    def as_full(self, x: TensorType) -> Full:
        return Full(x.shape, self.fill_value, self.dtype)


@operation
def constant(graph: Builder, value: Any, dtype: Any = None) -> Value:
    """A fixed array, a number, or a named size as a number."""
    if isinstance(value, Dim):
        return full(graph, (), value, dtype)
    array = as_host_array(value, None if dtype is None else dtypes.as_dtype(dtype))
    if array.size == 1:
        return graph.apply(Full(array.shape, array.item(), array.dtype))
    array = np.array(array, order="C")
    array.flags.writeable = False
    return graph.apply(Constant(array))


@operation
def full(graph: Builder, shape: ShapeLike, fill_value: Any, dtype: Any = None) -> Value:
    """An array of one repeated number."""
    return graph.apply(Full(as_shape(shape), *_one_number(fill_value, dtype)))


def _one_number(number: Any, dtype: Any) -> tuple[Any, DType]:
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(number, Dim):
        return number, dtypes.INT64 if dtype is None else dtype
    array = as_host_array(number, dtype)
    if array.size != 1:
        raise Error("the fill value must be one number")
    return array.item(), array.dtype


@operation
def zeros(graph: Builder, shape: ShapeLike, dtype: Any = "float32") -> Value:
    """An array of zeros."""
    return full(graph, shape, 0, dtype)


@operation
def ones(graph: Builder, shape: ShapeLike, dtype: Any = "float32") -> Value:
    """An array of ones."""
    return full(graph, shape, 1, dtype)


@operation
def full_like(x: Value, fill_value: Any, dtype: Any = None) -> Value:
    """One repeated number, in the shape and type of x."""
    return x.graph.apply(Like(*_one_number(fill_value, x.dtype if dtype is None else dtype)), x)


@operation
def zeros_like(x: Value, dtype: Any = None) -> Value:
    """Zeros in the shape and type of x."""
    return full_like(x, 0, dtype)


@operation
def ones_like(x: Value, dtype: Any = None) -> Value:
    """Ones in the shape and type of x."""
    return full_like(x, 1, dtype)


@operation
def arange(
    graph: Builder, start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None
) -> Value:
    """Evenly spaced numbers from `start` up to `stop`; with one argument, from 0."""
    if stop is None:
        start, stop = 0, start
    if step == 0:
        raise Error("the step cannot be zero")
    if any(isinstance(bound, float | np.floating) for bound in (start, stop, step)):
        count = max(math.ceil((stop - start) / step), 0)
        spaced = np.arange(count) * step + start
        return constant(graph, spaced, dtypes.FLOAT32 if dtype is None else dtype)
    start, stop, step = as_size(start), as_size(stop), int(as_size(step))
    span = stop - start if step > 0 else start - stop
    dtype = dtypes.INT64 if dtype is None else dtypes.as_dtype(dtype)
    counted_in = dtypes.INT32 if dtype == dtypes.INT32 else dtypes.INT64
    steps = graph.apply(Iota((dims.positive_part(span) + abs(step) - 1) // abs(step), counted_in))
    numbers = steps if (start, step) == (0, 1) else steps * step + start
    return numbers.astype(dtype)


@operation
def eye(
    graph: Builder, n_rows: Any, n_cols: Any = None, k: int = 0, dtype: Any = "float32"
) -> Value:
    """Ones on the k-th diagonal, zeros elsewhere."""
    rows, columns = arange(graph, n_rows), arange(graph, n_rows if n_cols is None else n_cols)
    return (rows[:, None] + k == columns).astype(dtype)


@operation
def is_training(graph: Builder) -> Value:
    """True in programs compiled for training. The branch that it rules out costs nothing."""
    return graph.apply(IsTraining())
