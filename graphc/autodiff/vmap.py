"""`vmap`: its arguments, its results and their axes.

The function is traced once, like the step of a scan that has no carry. `batching` then builds that
step for all the examples at once. The trace stays in the graph, where nothing uses it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from graphc import trees
from graphc.autodiff.batching import batched
from graphc.errors import Error
from graphc.ir.dims import Size, may_equal
from graphc.ir.site import Site, user_line
from graphc.ir.types import as_axis, as_integer
from graphc.ops.batching import Examples
from graphc.ops.core import Value
from graphc.ops.movement import Reshape, moveaxis, reshape
from graphc.ops.scan import ScanParts, leaf_as_value


class _Leaf(NamedTuple):
    """A leaf of the arguments or of the results, with the axis that was asked for it."""

    path: str
    item: Any
    axis: int | None


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Turn a function of one example into a function of many, which it computes at once.

    `in_axes` says along which axis of each argument the examples lie, or with None that they share
    it. `out_axes` says where they lie in each result. Either is one choice for all, or is nested
    like the arguments or the results. Keyword arguments are mapped along their first axis.

    >>> g = graphc.Graph()
    >>> rows, w = g.constant([[1, 2], [3, 4]]), g.constant([10, 1])
    >>> dots = graphc.vmap(lambda row, w: graphc.sum(row * w), in_axes=(0, None))(rows, w)
    >>> graphc.compile(dots, on="cpu")().numpy()
    array([12, 34])
    """
    if not callable(function):
        raise Site("vmap", user_line()).error(f"expected a function, not {function!r}")

    @functools.wraps(function)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        values = [leaf for leaf in trees.leaves((args, kwargs)) if isinstance(leaf, Value)]
        if not values:
            problem = "an argument must be a value; g.constant(...) makes one from an array"
            raise Site("vmap", user_line()).error(problem)
        graph = values[0].graph
        site = graph.site or Site("vmap", user_line())

        with graph.building(site, values):
            leaves = [*_with_axes(args, in_axes, "args"), *_with_axes(kwargs, 0, "kwargs")]
            stacks = {x.path: _examples_first(x, values) for x in leaves if x.axis is not None}
            loop = ScanParts(graph, graph.next_name("vmap"), _count(stacks), reverse=False)
            for path, stack in stacks.items():  # sizes that may be equal must be so at a call
                stacks[path] = loop.slice_of(reshape(stack, (loop.length, *stack.shape[1:])))
            args, kwargs = trees.like((args, kwargs), (stacks.get(x.path, x.item) for x in leaves))
            position = loop.step()

        # Outside the site, so that the function's own lines are blamed for its errors.
        with graph.mapping(loop.length, position):
            returned = function(*args, **kwargs)

        with graph.building(site):
            results = list(_with_axes(returned, out_axes, "result"))
            loop.ys = [leaf_as_value(result.item, values) for result in results]
            return trees.like(returned, list(map(_placed, results, batched(loop))))

    return mapped


def _with_axes(tree: Any, axes: Any, path: str) -> Iterator[_Leaf]:
    """Yield the leaves of `tree`. `axes` is nested like it, but may end above its leaves."""
    branches, wanted = _branches(tree), _branches(axes)
    if wanted is None:
        axis = None if axes is None else as_integer(axes, f"the axis of {path}")
        if branches is None and tree is not None:
            yield _Leaf(path, tree, axis)
        wanted = dict.fromkeys(branches or (), axis)
    elif branches is None or branches.keys() != wanted.keys():
        raise Error(f"the axes {axes!r} do not match {path}, which is {_described(tree)}")
    for key, branch in (branches or {}).items():
        yield from _with_axes(branch, wanted[key], f"{path}[{key!r}]")


def _branches(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    return tree if isinstance(tree, Mapping) else None


def _described(tree: Any) -> str:
    if isinstance(tree, list | tuple):
        return f"a {type(tree).__name__} of length {len(tree)}"
    return f"a dict with the keys {list(tree)}" if isinstance(tree, Mapping) else repr(tree)


def _examples_first(leaf: _Leaf, values: list[Value]) -> Value:
    try:
        x = leaf_as_value(leaf.item, values)
        return moveaxis(x, as_axis(leaf.axis, x.ndim), 0)
    except Error as error:
        raise Error(f"{leaf.path} cannot be mapped: {error}. An axis of None shares it") from None


def _count(stacks: Mapping[str, Value]) -> Size:
    if not stacks:
        raise Error("no argument is mapped: in_axes must give an axis for at least one")
    count, *others = (stack.shape[0] for stack in stacks.values())
    if not all(may_equal(count, other) for other in others):
        counts = ", ".join(f"{path} has {stack.shape[0]}" for path, stack in stacks.items())
        raise Error(f"the mapped axes differ in size: {counts}")
    return count


def _placed(leaf: _Leaf, result: Examples) -> Value:
    if leaf.axis is None:
        if result.is_batched:
            raise Error(f"{leaf.path} differs between the examples, so its axis cannot be None")
        return result.value
    stack = result.stacked()
    if not -stack.ndim <= leaf.axis < stack.ndim:
        raise Error(f"{leaf.path} gets {stack.ndim} dimensions, and so has no axis {leaf.axis}")
    # A node of its own, so that a name or a gradient concerns this result and nothing within.
    return moveaxis(stack.graph.apply(Reshape(stack.shape), stack), 0, leaf.axis)
