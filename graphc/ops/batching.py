"""What the ops' batching rules share. In a batched value, the first axis counts the examples."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.ir.dims import Size
from graphc.ir.types import Shape, with_axis
from graphc.ops.core import Value
from graphc.ops.movement import broadcast_to, moveaxis, reshape


@dataclass(frozen=True, eq=False)
class Examples:
    """An operand under `vmap`: a batched value, or one that all the examples share."""

    value: Value
    count: Size
    is_batched: bool

    @property
    def shape(self) -> Shape:
        """The shape of one example."""
        return self.value.shape[self.is_batched :]

    def stacked(self) -> Value:
        """Return the operand as a batched value, even if it is shared."""
        return broadcast_to(self.value, (self.count, *self.shape))

    def merged(self, axis: int) -> Value:
        """Return the examples concatenated along one of their axes."""
        shape = with_axis(self.shape, axis, self.count * self.shape[axis])
        return reshape(moveaxis(self.stacked(), 0, axis), shape)

    def unmerged(self, result: Value, axis: int) -> Value:
        """Cut a result that is as long as `merged(axis)` into a batched value."""
        shape = with_axis(result.shape, axis, self.count, self.shape[axis])
        return moveaxis(reshape(result, shape), axis, 0)
