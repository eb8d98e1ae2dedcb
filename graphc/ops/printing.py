"""`printed`: showing a value from inside a program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir.op import Kind, Op
from graphc.ir.types import TensorType
from graphc.ops import reduce
from graphc.ops.batching import Examples
from graphc.ops.core import Value
from graphc.ops.operation import operation


@dataclass(frozen=True)
class Reported(Op):
    """An identity whose value goes to the host. A second operand says whether it does."""

    kind, is_macro, has_effect = Kind.VIEW, True, True

    def infer(self, x: TensorType, *_: TensorType) -> TensorType:
        return x

    def reference(self, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
        return x

    def expanded(self, x: Value, *_: Value) -> Value:
        return x

    def vjp(self, slot: int, grad: Value, *_: Value) -> Any:
        return grad

    def gated(self, is_taken: Value, x: Value, *prints: Value) -> Value:
        return x.graph.apply(self, x, is_taken & prints[0] if prints else is_taken)

    def vmap(self, x: Examples, *prints: Examples) -> Value:
        return x.value.graph.apply(self, x.stacked(), *(reduce.any(each.value) for each in prints))


@dataclass(frozen=True)
class Print(Reported):
    """`passes.printing` makes an output of it."""

    name = "printed"
    label: str


@operation
def printed(x: Value, label: str | None = None) -> Value:
    """x. A program that computes the result prints it in each call, and in each step of a scan.

    >>> total, _ = graphc.scan(
    ...     lambda c, x: (graphc.printed(c + x, "sum"), None), 0, graphc.Graph().arange(2)
    ... )
    >>> _ = graphc.compile(total, on="cpu")()
    sum[0]: 0
    sum[1]: 1
    """
    if not isinstance(label, str | None):
        raise Error(f"the label must be text, not {type(label).__name__}")
    return x.graph.apply(Print(x.site.label if label is None else label), x)
