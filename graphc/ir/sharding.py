"""How a value is sharded over contexts, and how an op can work on such shards."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from graphc.ir.types import with_axis


@dataclass(frozen=True)
class Split:
    """Context i holds `sizes[i]` slices along `axis`."""

    axis: int
    sizes: tuple[int, ...]

    @staticmethod
    def evenly(axis: int, extent: int, count: int) -> Split:
        """Split `extent` into `count` shards, as `np.array_split` does."""
        size, longer = divmod(extent, count)
        return Split(axis, (size + 1,) * longer + (size,) * (count - longer))

    @property
    def ranges(self) -> list[range]:
        return [range(*ends) for ends in itertools.pairwise(itertools.accumulate((0, *self.sizes)))]

    def along(self, axis: int) -> Split:
        return Split(axis, self.sizes)

    def shape_of(self, shape: tuple[int, ...], index: int) -> tuple[int, ...]:
        return with_axis(shape, self.axis, self.sizes[index])

    def whole_shape(self, shard: tuple[int, ...]) -> tuple[int, ...]:
        return with_axis(shard, self.axis, sum(self.sizes))

    def is_contiguous(self, shape: tuple[int, ...]) -> bool:
        """Whether each shard is one stretch of the whole array's memory."""
        return all(extent == 1 for extent in shape[: self.axis])


class Unsplit(Enum):
    """Every context holds an array of the whole shape."""

    REPLICATED = "replicated"
    PARTIAL = "partial"  # the value is the sum of the arrays, or their reduction by some other op


Sharding: TypeAlias = Split | Unsplit
REPLICATED, PARTIAL = Unsplit.REPLICATED, Unsplit.PARTIAL


@dataclass(frozen=True)
class Partition:
    """Shardings of an op's operands and result, under which each context works on its shards."""

    operands: tuple[Sharding, ...]
    result: Sharding
    is_shifted: bool = False  # the op indexes the very axis along which its first operand is split
    is_local: bool = False  # each context's result is right only for the rows that it holds
