"""A param's optimizer state."""

from __future__ import annotations

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.state import slot_name
from graphc.ir.types import TensorType
from graphc.ops.core import Value
from graphc.ops.creation import State
from graphc.optim.gradients import Gradient


class Slots:
    """One param's optimizer state. It is keyed by param and slot, whichever optimizer asks."""

    def __init__(self, param: Value, gradient: Gradient) -> None:
        self._param, self._gradient = param, gradient
        self.updates: dict[Value, Value] = {}

    def __getitem__(self, slot: str) -> Value:
        """Return a slot's value before this step, in the rows that the gradient touches."""
        return self._gradient.read(self.array(slot))

    def update(self, slot: str, new: Value) -> Value:
        self.updates[self.array(slot)] = self._gradient.write(self.array(slot), new)
        return new

    def step(self) -> Value:
        """Count this step, and return its number, from 1."""
        count = self.scalar("step")
        self.updates[count] = count + 1
        return self.updates[count]

    def array(self, slot: str) -> Value:
        """Return a slot that is shaped like the param. Every slot starts at zero."""
        return self._state(slot, TensorType(self._param.shape, dtypes.widened(self._param.dtype)))

    def scalar(self, slot: str, dtype: DType = dtypes.INT64) -> Value:
        return self._state(slot, TensorType((), dtype))

    def _state(self, slot: str, type_: TensorType) -> Value:
        return self._param.graph.state(slot_name(name_of(self._param), slot), type_, 0)


def name_of(param: object) -> str:
    if not isinstance(param, Value) or not isinstance(op := param.op, State):
        raise Error(f"{param!r} is not a param")
    return op.key
