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
    """An identity on its first operand. `passes.effects` makes an update of the other two."""

    name, kind, is_composite = "track", Kind.VIEW, True

    momentum: float

    def infer(self, x: TensorType, average: TensorType, observed: TensorType) -> TensorType:
        if average != observed:
            raise Error(f"an average that is {average} cannot follow {observed}")
        return x

    def vjp(self, slot: int, grad: Value, *_: Value) -> Value | None:
        return None if slot else grad

    def vmap(self, x: Examples, average: Examples, observed: Examples) -> Value:
        """The examples share the average, which follows the mean of what they observe."""
        mean = observed.value.mean(0) if observed.is_batched else observed.value
        return mean.graph.apply(self, x.stacked(), average.value, mean)


@operation
def track(x: Value, average: Value, observed: Value, momentum: float) -> Value:
    """x. A program that computes it moves the param `average` toward `observed` by `momentum`."""
    if not isinstance(average.op, State):
        raise Error("the average must be a param")
    if not isinstance(momentum, Real) or not 0 <= momentum <= 1:
        raise Error(f"momentum must be a number from 0 to 1, not {momentum!r}")
    return x.graph.apply(Track(float(momentum)), x, average, observed)
