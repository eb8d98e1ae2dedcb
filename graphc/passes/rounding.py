"""Rounding every 16-bit result, for batch invariance.

Otherwise an intermediate stays in float32 unless it is stored, and that depends on its size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Element, Scalar
from graphc.ir.types import TensorType
from graphc.ops.core import Builder, Value
from graphc.ops.formula import Map
from graphc.ops.passing import Cast, Where
from graphc.passes.rewrite import rewrite


@dataclass(frozen=True)
class RoundToType(Map):
    name = "round_to_type"

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def lower(self, at: Element) -> Scalar:
        return Call(at.type.dtype, "cast", (at.read(0, at.position),), takes_type=True)


def is_arithmetic(op: Op) -> bool:
    """Whether it is a map that computes new numbers, and so rounds them only if they are stored."""
    is_map = op.is_elementwise and op.kind is Kind.MAP and not op.is_stored
    return is_map and not (op.keeps_bytes or isinstance(op, Cast | Where))


def round_intermediates(computation: Computation) -> Computation:
    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if not is_arithmetic(op):
            return None
        value = graph.apply(op, *operands)
        return graph.apply(RoundToType(), value) if value.dtype in dtypes.HALVES else value

    return rewrite(computation, rule).finish()
