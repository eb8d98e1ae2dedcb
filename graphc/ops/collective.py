"""Values on several contexts: hints for SPMD partitioning, and collectives between pins.

Such a collective takes one value for each context, pinned there. It is ordinary slicing, joining
and adding: the scheduler makes a transfer wherever a node reads one that is pinned elsewhere.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphc.ir import dtypes
from graphc.ir.dims import Size
from graphc.ir.sharding import Split
from graphc.ir.types import TensorType, as_axis
from graphc.ops.core import Value
from graphc.ops.creation import Input, State
from graphc.ops.movement import reshape
from graphc.ops.operation import operation
from graphc.ops.passing import Copy
from graphc.ops.slicing import concat, narrow

_ALIGNMENT = 8  # elements: an all-reduce's chunks start where vector loads can


class _Transparent(Copy):
    """A copy that is there for its placement, so that no simplification may remove it."""

    keeps_bytes = True

    def simplified(self, type_: TensorType, x: Value, *_: Value) -> None:
        return None

    def can_fold(self, x: Any) -> bool:
        return False

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Any:
        return grad


@dataclass(frozen=True)
class Shard(_Transparent):
    """A request for its operand split along an axis, or with none, replicated."""

    is_hint = True

    axis: int | None
    is_firm: bool = True  # the user's wish, which operands yield to

    @property
    def name(self) -> str:  # type: ignore[override]
        return "replicate" if self.axis is None else "shard"

    @property
    def arguments(self) -> dict[str, Any]:
        return {} if self.axis is None else {"axis": self.axis}

    def batch(self, length: Size) -> Shard:
        return Shard(None if self.axis is None else self.axis + 1, self.is_firm)


class Materialize(_Transparent):
    """A copy that no pass removes, so that a value exists on its own context."""

    name = "here"


@operation
def shard(x: Value, axis: int) -> Value:
    """x, split along an axis over the program's contexts. A param or an input is stored so."""
    return _hint(x, as_axis(axis, x.ndim))


@operation
def replicate(x: Value) -> Value:
    """x, whole on each of the program's contexts. A param or an input is stored so."""
    return _hint(x, None)


def _hint(x: Value, axis: int | None) -> Value:
    if isinstance(op := x.op, Input | State):
        x.graph.stored_axes[op.key] = axis
    return x.graph.apply(Shard(axis), x)


@operation
def here(x: Value) -> Value:
    """A copy of x, made on the context that this node is pinned to."""
    return materialize(x)


def materialize(x: Value) -> Value:
    return x.graph.apply(Materialize(), x)


def beside(parts: Sequence[Value]) -> Iterator[tuple[int, Value]]:
    """Yield each part with its number. What the loop's body builds is pinned where that part is."""
    for number, part in enumerate(parts):
        with part.graph.pinned(part.site.context):
            yield number, part


def _cut(parts: Sequence[Value], into: Split) -> list[list[Value]]:
    """Return, for each context, its shard of every part. A shard is cut before it travels."""
    shards = [
        [materialize(narrow(part, into.axis, each.start, len(each))) for each in into.ranges]
        for _, part in beside(parts)
    ]
    return [list(received) for received in zip(*shards, strict=True)]


def all_gather(parts: Sequence[Value], axis: int) -> list[Value]:
    sent = [materialize(part) for _, part in beside(parts)]
    return [materialize(concat(sent, axis)) for _ in beside(parts)]


def split(replicas: Sequence[Value], into: Split) -> list[Value]:
    ranges = into.ranges
    return [narrow(x, into.axis, ranges[n].start, len(ranges[n])) for n, x in beside(replicas)]


def reduce_scatter(parts: Sequence[Value], into: Split) -> list[Value]:
    """Sum the parts, each element on one context and in the order of the parts."""
    received, dtype = _cut(parts, into), parts[0].dtype
    wide = dtypes.widened(dtype)
    return [
        materialize(
            functools.reduce(operator.add, (x.astype(wide) for x in received[number])).astype(dtype)
        )
        for number, _ in beside(parts)
    ]


def all_reduce(parts: Sequence[Value]) -> list[Value]:
    """All-reduce as a reduce-scatter and an all-gather, so that all get the same bits."""
    count, shape = parts[0].type.count, parts[0].shape
    blocks = Split.evenly(0, -(-count // _ALIGNMENT), len(parts))
    sizes = (
        len(range(count)[each.start * _ALIGNMENT : each.stop * _ALIGNMENT])
        for each in blocks.ranges
    )
    flat = [reshape(part, count) for _, part in beside(parts)]
    totals = all_gather(reduce_scatter(flat, Split(0, tuple(sizes))), 0)
    return [reshape(total, shape) for _, total in beside(totals)]
