"""The ops behind `cond` and `while_loop`.

Both are plain dataflow: a branch is computed and then selected, and a while loop is a scan whose
steps select the old state once its condition has failed. These ops mean no more than a select or an
identity, and tell the compiler which kernels and steps it can skip.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.ir.op import Kind
from graphc.ir.scalar import Element, Scalar
from graphc.ir.types import TensorType
from graphc.ops.core import Value
from graphc.ops.formula import Map
from graphc.ops.movement import broadcast_to
from graphc.ops.operation import operation
from graphc.ops.passing import Copy, Where
from graphc.ops.scan import ScanParts


@dataclass(frozen=True)
class _Flag(Map):
    """The truth values in its first operand."""

    name = "identity"

    def infer(self, flag: TensorType, *_: TensorType) -> TensorType:
        return flag

    def reference(self, flag: np.ndarray, *_: np.ndarray) -> np.ndarray:
        return flag

    def lower(self, at: Element) -> Scalar:
        return at.read(0, at.position)


class Predicate(_Flag):
    """A `cond`'s predicate, which is kept in memory for its branches' kernels to test."""

    is_stored = True

    def simplified(self, type_: TensorType, flag: Value) -> Any:
        return flag if type_.count > 1 else None  # under vmap, both branches run

    def __str__(self) -> str:
        return "predicate"


class LikelyPredicate(Predicate):
    """A predicate that nearly always holds, so that its other side is counted as no work."""


class Branch(Where):
    """A select by a `Predicate`. No kernel of a branch takes it in, since that could not skip."""

    is_barrier = True

    def simplified(self, type_: TensorType, condition: Value, x1: Value, x2: Value) -> Any:
        if (simpler := super().simplified(type_, condition, x1, x2)) is not None:
            return simpler
        source = condition
        while source.op.kind is Kind.VIEW and len(source.operands) == 1:
            (source,) = source.operands
        is_plain = not isinstance(source.op, Predicate)
        return x1.graph.apply(Where(), condition, x1, x2) if is_plain else None

    def vjp(self, slot: int, grad: Value, out: Value, condition: Value, *_: Value) -> Value:
        sides = grad, grad.graph.zeros(grad.shape, grad.dtype)
        return grad.graph.apply(self, condition, *sides[:: 1 if slot == 1 else -1])

    def __str__(self) -> str:
        return "branch"


class LoopEntry(_Flag):
    """Whether a while loop takes a first step. In a branch that is not taken, it does not."""

    def gated(self, is_taken: Value, flag: Value) -> Value:
        return flag.graph.apply(self, flag & is_taken)

    def simplified(self, type_: TensorType, flag: Value) -> Any:
        return flag


class LoopCondition(_Flag):
    """Whether a while loop goes on, and whether it did before. Once none does, nothing changes."""

    name = "loop_condition"


@operation
def loop_condition(goes_on: Value, went_on: Value) -> Value:
    """`goes_on`. A scan may end once it is false, since its carry then stays as it is."""
    return goes_on.graph.apply(LoopCondition(), goes_on, went_on)


def branch(predicate: Value, x1: Value, x2: Value) -> Value:
    return x1.graph.apply(Branch(), broadcast_to(predicate, x1.shape), x1, x2)


def entering(predicate: Value, side: bool, x: Value) -> Value:
    """Return x for one side of a branch. It gets a gradient only if that side is taken."""
    sides = x, x.graph.apply(Copy(), x)
    return branch(predicate, *sides[:: 1 if side else -1])


def condition_of(loop: ScanParts) -> Value | None:
    """Return the `LoopCondition` of a scan that is a while loop."""
    own = loop.around | {loop.loop}
    conditions = (x for x in loop.body() if isinstance(x.op, LoopCondition) and x.loops <= own)
    return next(conditions, None)


def exits_early(loop: ScanParts) -> bool:
    """Whether it is a while loop whose later steps leave nothing, not even ys."""
    return not loop.ys and condition_of(loop) is not None
