"""The ops of plans with dynamic sizes. `graphc.dynamic` makes them; no model contains them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.ir import dims, dtypes
from graphc.ir.dims import Size
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Coordinate, Element, Scalar
from graphc.ir.site import Site
from graphc.ir.types import TensorType
from graphc.ops.core import Builder, Value
from graphc.ops.indexing import CheckedIndex
from graphc.ops.movement import broadcast_to, reshape
from graphc.ops.passing import Where
from graphc.ops.scan import ScanParts


@dataclass(frozen=True)
class RunTimeSize(Op):
    """A size as a scalar in memory, which the host computes for each call."""

    name, kind = "size", Kind.STORED
    size: Size

    def infer(self) -> TensorType:
        return TensorType((), dtypes.INT64)


@dataclass(frozen=True)
class IsLive(Op):
    """Which positions of a padded axis hold true elements, as far as one of its factors says.

    The factor has `capacity` digits, each `stride` long. Those below the operand are live.
    """

    name, kind, cost = "is_live", Kind.VIEW, 1
    extent: int
    stride: int
    capacity: int

    def infer(self, size: TensorType) -> TensorType:
        return TensorType((self.extent,), dtypes.BOOL)

    def reference(self, size: np.ndarray) -> Any:
        return np.arange(self.extent) // self.stride % self.capacity < size

    def can_fold(self, size: np.ndarray) -> bool:
        return False  # one size is no uniform mask

    def lower(self, at: Element) -> Scalar:
        dtype = dtypes.INT32 if self.capacity < 2**31 else dtypes.INT64
        digit = Coordinate(dtype, at.position[0] // self.stride % self.capacity)
        size = Call(dtype, "cast", (at.read(0, ()),), takes_type=True)
        return Call(dtypes.BOOL, "<", (digit, size))


class Mask(Where):
    """A select that puts one number in the padding of its second operand."""

    name = "mask"


@dataclass(frozen=True)
class CheckedDynamicIndex(CheckedIndex):
    """A check of indices that have been compared with a dynamic size, and spoiled if they fail."""

    limits: str

    @property
    def valid(self) -> str:
        return self.limits


def run_time_size(graph: Builder, size: Size) -> Value:
    """Return a size as an int64 scalar."""
    if isinstance(size, int):
        return graph.full((), size, dtypes.INT64)
    with graph.building(Site("size", "graphc", dims.plain_text(size))):
        return graph.apply(RunTimeSize(size))


def along(vector: Value, axis: int, like: Value) -> Value:
    """Broadcast a vector that lies along one axis of `like`."""
    return broadcast_to(reshape(vector, (vector.size, *[1] * (like.ndim - axis - 1))), like.shape)


def masked(x: Value, is_live: Value, fill: Any) -> Value:
    return x.graph.apply(Mask(), is_live, x, x.graph.full(x.shape, fill, x.dtype))


def masked_steps(stack: Value, count: Size | None, fill: Any = 0) -> Value:
    """Fill the slices of a scan's stack that lie beyond its `count` of steps, if it has one."""
    if count is None:
        return stack
    extent = stack.type.extents[0]
    is_live = stack.graph.apply(IsLive(extent, 1, extent), run_time_size(stack.graph, count))
    return masked(stack, along(is_live, 0, stack), fill)


def last_step(loop: ScanParts) -> Any:
    """Return the highest position that a scan visits."""
    if loop.count is None:
        return loop.length - 1
    return run_time_size(loop.graph, loop.count - 1).astype(dtypes.INT32)
