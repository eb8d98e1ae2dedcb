"""Running averages, which a program updates whenever it computes what they follow."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real

from graphc.errors import Error
from graphc.ir.op import Kind, Op
from graphc.ir.types import TensorType
from graphc.ops.batching import Examples
from graphc.ops.core import Value
from graphc.ops.creation import State
from graphc.ops.operation import operation


@dataclass(frozen=True)
class Track(Op):
    """An identity on its first operand. `passes.effects` makes an update of the next two.

    In a branch, a fourth says whether the average moves.
    """

    name, kind, is_composite, has_effect = "track", Kind.VIEW, True, True

    momentum: float

    def infer(
        self, x: TensorType, average: TensorType, observed: TensorType, *_: TensorType
    ) -> TensorType:
        if average != observed:
            raise Error(f"an average that is {average} cannot follow {observed}")
        return x

    def vjp(self, slot: int, grad: Value, *_: Value) -> Value | None:
        return None if slot else grad

    def gated(
        self, is_taken: Value, x: Value, average: Value, observed: Value, *moves: Value
    ) -> Value:
        while not isinstance(average.op, State):  # it has entered the branch
            average = average.operands[-1]
        return x.graph.apply(self, x, average, observed, is_taken & moves[0] if moves else is_taken)

    def vmap(self, x: Examples, average: Examples, observed: Examples, *moves: Examples) -> Value:
        """The examples share the average, which follows the mean of what they observe."""
        if moves and moves[0].is_batched:
            raise Error(
                "running statistics cannot be updated in a branch that only some examples take"
            )
        mean = observed.value.mean(0) if observed.is_batched else observed.value
        return mean.graph.apply(self, x.stacked(), average.value, mean, *(m.value for m in moves))


@operation
def track(x: Value, average: Value, observed: Value, momentum: float) -> Value:
    """x. A program that computes it moves the param `average` toward `observed` by `momentum`."""
    if not isinstance(average.op, State):
        raise Error("the average must be a param")
    if not isinstance(momentum, Real) or not 0 <= momentum <= 1:
        raise Error(f"momentum must be a number from 0 to 1, not {momentum!r}")
    return x.graph.apply(Track(float(momentum)), x, average, observed)
