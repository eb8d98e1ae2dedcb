"""How an array is seen by a kernel that works along some of its axes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from graphc.ir.index import Index, flatten
from graphc.ir.types import TensorType


@dataclass(frozen=True)
class ReduceShape:
    """An array seen as (outer, length, inner): outer * inner rows along the middle axis."""

    outer: int
    length: int
    inner: int

    @staticmethod
    def along(x: TensorType, first: int, last: int) -> ReduceShape:
        runs = x.extents[:first], x.extents[first : last + 1], x.extents[last + 1 :]
        return ReduceShape(*map(math.prod, runs))

    @property
    def count(self) -> int:
        return self.outer * self.inner

    @property
    def elements(self) -> int:
        return self.count * self.length

    def offset(self, row: Index, along: Index) -> Index:
        """Return the offset in the array of element `along` of a row."""
        position = row // self.inner, along, row % self.inner
        return flatten(position, (self.outer, self.length, self.inner))
