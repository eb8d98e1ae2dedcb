"""Nodes with several results. Such a node has a `TupleType`, and only its elements have users."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.ir.op import Kind, Op
from graphc.ir.types import TensorType, TupleType
from graphc.ops.core import Value


class TupleOp(Op):
    """An op with several results, which one kernel computes together."""

    kind = Kind.ANCHOR

    def simplified_element(self, *number_type_operands: Any, **_: Any) -> Any:
        """Return a simpler value for result `number`, or None."""
        return None

    def element_arguments(self, number: int) -> dict[str, Any]:
        """Return the arguments with which the operation `name` gives result `number` alone."""
        raise NotImplementedError


@dataclass(frozen=True)
class GetTupleElement(Op):
    """One result of a `TupleOp`. It is the buffer that the op's kernel writes, and no copy."""

    name, kind = "get_tuple_element", Kind.ANCHOR

    number: int

    def infer(self, results: TupleType) -> TensorType:
        return results.members[self.number]

    def reference(self, results: Sequence[np.ndarray]) -> np.ndarray:
        return results[self.number]

    def simplified(self, type_: TensorType, results: Value) -> Any:
        op = results.op
        assert isinstance(op, TupleOp)
        return op.simplified_element(self.number, type_, *results.operands)


def element(results: Value, number: int) -> Value:
    """Return one result of a node that has several. It is on that node's context."""
    with results.graph.pinned(results.site.context):
        return results.graph.apply(GetTupleElement(number), results)


def elements(results: Value) -> list[Value]:
    assert isinstance(results.type, TupleType)
    return [element(results, number) for number in range(len(results.type.members))]


def producer_of(value: Value) -> Value:
    """Return the node whose op computes `value`: itself, or the tuple that it is an element of."""
    return value.operands[0] if isinstance(value.op, GetTupleElement) else value
