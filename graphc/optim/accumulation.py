"""Gradient accumulation: one update from the gradients of several calls."""

from __future__ import annotations

from graphc.ops.core import Value
from graphc.ops.passing import where
from graphc.optim.gradients import Gradient
from graphc.optim.slots import Slots


class GradientAccumulator:
    """One param's mean gradient over `steps` calls, in which this call counts as `weight`."""

    def __init__(self, param: Value, gradient: Value, weight: Value | int, steps: int) -> None:
        slots = Slots(param, Gradient(gradient))
        total, count = slots.array("accumulated"), slots.scalar("accumulated_steps")
        weights = slots.scalar("accumulated_weight", total.dtype)
        weight = weight.astype(total.dtype) if isinstance(weight, Value) else weight
        self._sums = {
            total: total + weight * gradient.astype(total.dtype),
            weights: weights + weight,
            count: count + 1,
        }
        self._is_due = self._sums[count] >= steps
        self.mean = self._sums[total] / where(self._sums[weights] == 0, 1, self._sums[weights])

    def when_due(self, updates: dict[Value, Value]) -> dict[Value, Value]:
        """Return updates that apply these in the last of the calls, and add up in the others."""
        held = {old: where(self._is_due, new, old) for old, new in updates.items()}
        return held | {old: where(self._is_due, 0, new) for old, new in self._sums.items()}
