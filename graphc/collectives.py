"""Collectives on lists with one part for each context.

The parts are `Array`s, or values of a graph that are pinned to contexts, in which case the
collective becomes part of that graph. Uneven sizes divide as in `np.array_split`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from graphc.errors import Error
from graphc.ir.sharding import Split
from graphc.ir.types import TensorType, as_axis
from graphc.model.compiling import compile
from graphc.model.graph import Graph
from graphc.model.program import Program
from graphc.ops import collective
from graphc.ops.core import Value
from graphc.ops.operation import located
from graphc.runtime.array import Array, array, check_shards
from graphc.runtime.context import Context

__all__ = ["all_gather", "all_reduce", "broadcast", "reduce_scatter", "scatter", "split"]

_Rule = Callable[[Sequence[Value], int], list[Value]]


def scatter(data: Any, contexts: Any, axis: int = 0) -> list[Array]:
    """Split `data` along `axis`, and return one piece on each context."""
    return array(data, on=contexts, axis=axis).shards


def broadcast(data: Any, contexts: Any) -> list[Array]:
    """Return a copy of `data` on each context."""
    return array(data, on=contexts).shards


def all_reduce(parts: Sequence[Any]) -> list[Any]:
    """Return the sum of the parts on every context, with the same bits on each.

    >>> parts = graphc.collectives.scatter([1, 2, 10, 20], "cpu/2")
    >>> [each.numpy().tolist() for each in graphc.collectives.all_reduce(parts)]
    [[11, 22], [11, 22]]
    """
    return _apply(_all_reduce, parts, None)


def all_gather(parts: Sequence[Any], axis: int = 0) -> list[Any]:
    """Return the parts, concatenated along `axis`, on every context."""
    return _apply(collective.all_gather, parts, axis, joins=True)


def reduce_scatter(parts: Sequence[Any], axis: int = 0) -> list[Any]:
    """Sum the parts, and return one piece of the sum on each context."""
    return _apply(_reduce_scatter, parts, axis)


def split(replicas: Sequence[Any], axis: int = 0) -> list[Any]:
    """Return each context's piece of its own replica. Nothing is transferred."""
    return _apply(_split, replicas, axis)


def _all_reduce(parts: Sequence[Value], _: int) -> list[Value]:
    if not isinstance(parts[0].size, int):
        total = functools.reduce(lambda a, b: a + b, parts)  # no fixed size to divide
        return [collective.here(total) for _ in collective.beside(parts)]
    return collective.all_reduce(parts)


def _reduce_scatter(parts: Sequence[Value], axis: int) -> list[Value]:
    return collective.reduce_scatter(parts, _even_split(parts, axis))


def _split(parts: Sequence[Value], axis: int) -> list[Value]:
    return collective.split(parts, _even_split(parts, axis))


def _even_split(parts: Sequence[Value], axis: int) -> Split:
    if not isinstance(extent := parts[0].shape[axis], int):
        raise Error(f"the named size {extent} cannot be divided here; graphc.shard can")
    return Split.evenly(axis, extent, len(parts))


def _apply(rule: _Rule, parts: Sequence[Any], axis: int | None, joins: bool = False) -> list[Any]:
    parts = list(parts) if isinstance(parts, list | tuple) else []
    if parts and all(isinstance(part, Value) for part in parts):
        if not joins and len({part.type for part in parts}) > 1:
            raise Error(f"the parts do not match: {', '.join(map(repr, parts))}")
        return located(rule)(parts, 0 if axis is None else as_axis(axis, parts[0].ndim))
    check_shards(parts, axis if joins else None)
    axis = 0 if axis is None else as_axis(axis, parts[0].ndim)
    placed = tuple((TensorType(part.shape, part.dtype), part.context) for part in parts)
    return _program(rule, axis, placed)({str(number): part for number, part in enumerate(parts)})


@functools.lru_cache(maxsize=16)
def _program(rule: _Rule, axis: int, placed: tuple[tuple[TensorType, Context], ...]) -> Program:
    graph, parts = Graph(), []
    for number, (type_, context) in enumerate(placed):
        with graph.context(context.name):
            parts.append(graph.input(str(number), type_.shape, type_.dtype))
    results = located(rule)(parts, axis)
    delivered = [collective.here(results[number]) for number, _ in collective.beside(parts)]
    return compile(delivered, on={context.name: context for _, context in placed})
