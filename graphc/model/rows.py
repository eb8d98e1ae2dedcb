"""How a program's inputs and outputs are divided when each rank has its own rows of the batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphc.ir import dims
from graphc.ir.sharding import REPLICATED, Sharding, Split
from graphc.ir.types import Shape
from graphc.ops.core import Value
from graphc.passes.specialize import BATCH


def batch_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if BATCH in dims.names_in(size)]


def output_sharding(value: Value, sizes: Mapping[str, int], rows: Sequence[int]) -> Sharding:
    """Return a split along the first size that the ranks' rows add up to, such as 3 * batch."""
    for axis in batch_axes(value.shape):
        size = value.shape[axis]
        shards = tuple(dims.evaluate(size, {**sizes, BATCH: count}) for count in rows)
        if sum(shards) == dims.evaluate(size, sizes):
            return Split(axis, shards)
    return REPLICATED


def input_sharding(value: Value, sizes: Mapping[str, int], rows: Sequence[int]) -> Sharding:
    sharding = output_sharding(value, sizes, rows)
    if len(batch_axes(value.shape)) != isinstance(sharding, Split):
        raise value.site.error(f"{value.type} cannot be put together from each rank's rows")
    return sharding
