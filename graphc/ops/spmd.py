"""The ops of a rank's own computation. `graphc.spmd` makes them; no model contains them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.index import Index, Lookup
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Element, Scalar
from graphc.ir.types import Shape, TensorType, TupleType, with_axis
from graphc.ops.core import Value
from graphc.ops.movement import Broadcast, Reshape
from graphc.ops.tuples import TupleOp
from graphc.routes import Route

TOKEN = TensorType((), dtypes.UINT8)


@dataclass(frozen=True)
class RankNumber(Op):
    """The rank's own number, as a scalar in memory. So ranks with like shards share their plan."""

    name, kind = "rank", Kind.STORED

    def infer(self) -> TensorType:
        return TensorType((), dtypes.INT32)


@dataclass(frozen=True)
class DynamicSlice(Op):
    """`size` slices along an axis, from `multiple` times its second operand on."""

    name, kind, cost = "dynamic_slice", Kind.MAP, 1

    axis: int
    size: int
    multiple: int  # which tells a kernel that its vectors are aligned

    def infer(self, x: TensorType, start: TensorType) -> TensorType:
        return TensorType(with_axis(x.shape, self.axis, self.size), x.dtype)

    def reference(self, x: np.ndarray, start: np.ndarray) -> np.ndarray:
        first = self.multiple * int(start)
        return x[(*[slice(None)] * self.axis, slice(first, first + self.size))]

    def simplified(self, type_: TensorType, x: Value, start: Value) -> Any:
        if type_ == x.type:
            return x
        if (number := x.op.uniform_value) is not None:
            return x.graph.full(type_.shape, number, type_.dtype)
        if not isinstance(op := x.op, Broadcast):
            return None
        (inner,) = x.operands
        inner = inner if self.axis in op.repeated else x.graph.apply(self, inner, start)
        return x.graph.apply(op.resized(type_.shape), inner)

    def is_free(self, *_: TensorType) -> bool:
        return True

    def lower(self, at: Element) -> Scalar:
        last = (at.operands[0].extents[self.axis] - self.size) // self.multiple
        index = Index.of(Lookup(at.read(1, ()), last)) * self.multiple + at.position[self.axis]
        return at.read(0, with_axis(at.position, self.axis, index))


@dataclass(frozen=True)
class Collective(TupleOp):
    """Moves the bytes of each operand between the ranks, by its route, into a result.

    The last result is a token, which the next collective takes as a further operand. So all ranks
    keep them all, and in one order, whatever their shards let the later passes do. The counts of a
    ragged route come between the two.
    """

    name, takes_buffers = "collective", True

    routes: tuple[Route, ...]
    shapes: tuple[Shape, ...]
    labels: tuple[str, ...]
    number: int = 0
    deadline: int | None = None  # the later one before which its readers free their memory

    def infer(self, *operands: TensorType) -> TensorType:
        results = (
            TensorType(shape, x.dtype) for shape, x in zip(self.shapes, operands, strict=False)
        )
        return TupleType.of((*results, TOKEN))

    def simplified(self, type_: TensorType, *operands: Value) -> Any:
        flat = [x.operands[0] if isinstance(x.op, Reshape) else x for x in operands]
        is_same = all(a is b for a, b in zip(flat, operands, strict=True))
        return None if is_same else operands[0].graph.apply(self, *flat)

    def __str__(self) -> str:
        return f"{self.name}[{self.number}: {', '.join(self.labels)}]"
