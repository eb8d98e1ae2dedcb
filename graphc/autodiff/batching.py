"""Building a function of one example for all the examples at once, by each op's batching rule."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from graphc.autodiff.dependence import dependents
from graphc.autodiff.remat import region_of
from graphc.errors import Error
from graphc.ops.batching import Examples
from graphc.ops.core import Value
from graphc.ops.custom import CustomGradient, CustomKernel
from graphc.ops.indexing import Take
from graphc.ops.movement import swapaxes
from graphc.ops.scan import Carry, Scan, ScanParts, ScanSlice, scan
from graphc.ops.tuples import GetTupleElement


def batched(trace: ScanParts) -> list[Examples]:
    """Return the ys of a scan without carries, with all its steps computed side by side."""
    graph, batcher = trace.graph, _Batcher(trace)
    with graph.pinned(None):  # each node keeps the pin that it was traced with
        for region, values in itertools.groupby(batcher.body, region_of):
            with nullcontext() if region is None else graph.recompute():
                for value in values:
                    with graph.building(value.site):
                        batcher.add(value)
    return list(map(batcher.examples, trace.ys))


class _Batcher:
    """What varies between the examples gets a first axis for them. The rest is computed once."""

    def __init__(self, trace: ScanParts) -> None:
        self.body = trace.body()
        self._trace, self._graph, self._count = trace, trace.graph, trace.length
        self._varying = dependents(filter(trace.is_step, self.body), self.body, _operands)
        self._built: dict[Value, Any] = {}  # for a node with several results, a list of them

    def examples(self, value: Value) -> Examples:
        return Examples(self._built.get(value, value), self._count, value in self._varying)

    def add(self, value: Value) -> None:
        op, operands = value.op, value.operands
        if isinstance(op, GetTupleElement) and operands[0] in self._varying:
            self._built[value] = self._built[operands[0]][op.number]
        elif value in self._varying:
            self._built[value] = self._batched(value, *map(self.examples, operands))
        elif any(x in self._built for x in operands):  # it follows a shared result of a scan
            self._built[value] = self._graph.apply(op, *(self._built.get(x, x) for x in operands))

    def _batched(self, value: Value, *operands: Examples) -> Any:
        graph, op = self._graph, value.op
        if self._trace.is_step(value):
            return graph.arange(self._count, dtype=value.dtype)
        if self._trace.is_slice(value):
            return Take(0).vmap(*operands) if operands[0].is_batched else operands[0].value
        if (result := op.vmap(*operands)) is not NotImplemented:
            return result
        if isinstance(op, Scan):
            return self._scan(ScanParts.of(graph, op, value.operands))
        if isinstance(op, Carry):
            return graph.apply(replace(op, shape=(self._count, *op.shape)))
        if isinstance(op, ScanSlice):
            return graph.apply(op, swapaxes(operands[0].value, 0, 1), operands[1].value)
        if isinstance(op, CustomKernel):
            return _one_by_one(op, operands)
        if op.is_composite:
            return _mapped(op.expanded, operands)
        if isinstance(op, CustomGradient):
            op = BatchedGradient(op.definition, op.attributes.get("depth", 0) + 1)
        if (stacked := op.batch(self._count)) is not None:
            return graph.apply(stacked, *(x.stacked() for x in operands))
        try:
            return _mapped(op.expanded, operands)
        except NotImplementedError:
            raise Error("vmap has no batching rule for this op") from None

    def _scan(self, old: ScanParts) -> list[Value]:
        """Batch the carries that vary in any step, and the ys that do."""
        new, count = old.emptied(), len(old.inits)
        for init, next_ in zip(old.inits, old.nexts, strict=True):
            pair = self.examples(init), self.examples(next_)
            varies = any(x.is_batched for x in pair)
            for values, x in zip((new.inits, new.nexts), pair, strict=True):
                values.append(x.stacked() if varies else x.value)
        new.ys = [self.examples(y).value for y in old.ys]
        results = new.finish()
        ys = zip(results[count:], old.ys, strict=True)
        return results[:count] + [swapaxes(x, 0, 1) if y in self._varying else x for x, y in ys]


@dataclass(frozen=True)
class BatchedGradient(CustomGradient):
    """A user's VJP, which was written for one example, on operands with `depth` further axes."""

    depth: int

    def vjp(self, slot: int, grad: Value, out: Value, *operands: Value) -> Any:
        own = CustomGradient(self.definition)
        own = replace(self, depth=self.depth - 1) if self.depth > 1 else own
        stacks = [Examples(x, out.shape[0], True) for x in (grad, out, *operands)]
        return _mapped(lambda *example: own.vjp(slot, *example), stacks)


def _mapped(function: Callable[..., Value | None], operands: Sequence[Examples]) -> Value | None:
    """Return the batched result of a function of one example's operands."""
    graph = operands[0].value.graph
    trace = ScanParts(graph, graph.next_name("vmap"), operands[0].count, reverse=False)
    result = function(*(trace.slice_of(x.value) if x.is_batched else x.value for x in operands))
    return None if result is None else batched(replace(trace, ys=[result]))[0].stacked()


def _one_by_one(op: CustomKernel, operands: Sequence[Examples]) -> Any:
    """Launch a user's kernel for each example in turn, since only its author could batch it."""

    def step(_: None, slices: list[Value | None]) -> tuple[None, Value]:
        own = (x.value if one is None else one for x, one in zip(operands, slices, strict=True))
        return None, operands[0].value.graph.apply(op, *own)

    return scan(step, None, [x.value if x.is_batched else None for x in operands])[1]


def _operands(value: Value) -> list[Value]:
    return value.operands
