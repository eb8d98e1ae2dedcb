"""`scan`: a loop whose body is a function of values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc import trees
from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dims import Dim
from graphc.ir.host import as_numbers
from graphc.ir.site import Site, user_line
from graphc.ir.types import as_size
from graphc.ops.promotion import as_value, result_type
from graphc.ops.recurrence import Recurrence
from graphc.ops.value import Value

_DEEPEST = 64  # a plan holds a loop's plan, and is read by recursion


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Applies `step(carry, x) -> (carry, y)` along the first axis of `xs`.

    Returns the last carry and the stacked ys. Each of them may be a value, None, or a tuple, list
    or dict. Without `xs`, give a `length`. With `reverse`, the steps begin at the end, and each y
    stays at the position of its x.
    """
    values = [leaf for leaf in trees.leaves((init, xs)) if isinstance(leaf, Value)]
    if not values:
        problem = "init or xs needs a value of a graph; g.constant(...) makes one from an array"
        raise Site("scan", user_line()).error(problem)
    graph = values[0].graph
    site = graph.site or Site("scan", user_line())

    with graph.building(site, values):
        if not callable(step):
            raise Error(f"the step must be a function, not {type(step).__name__}")
        if len(graph.scans) >= _DEEPEST:
            raise Error(f"scans can be nested at most {_DEEPEST} deep")
        sequences = [_as_value(leaf, values) for leaf in trees.leaves(xs)]
        loop = Recurrence(graph, graph.next_name("scan"), _length(sequences, length), bool(reverse))
        carries = [loop.carry(_as_value(leaf, values)) for leaf in trees.leaves(init)]
        slices = list(map(loop.slice_of, sequences))
        position = loop.step()

    # Outside the site, so that the step's own lines are blamed for its errors.
    with graph.repeating(loop.length, position, loop.reverse):
        returned = step(trees.like(init, carries), trees.like(xs, slices))

    with graph.building(site):
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise Error("the step must return a pair: the carry, and a y or None")
        if (nexts := trees.leaves_like(init, returned[0])) is None:
            raise Error("the step must return a carry with the structure of init")
        loop.nexts = [_next(new, old) for new, old in zip(nexts, carries, strict=True)]
        loop.ys = [_as_value(y, values) for y in trees.leaves(returned[1])]
        results = iter(finish_for_gradients(loop, carries))
    return trees.like(init, results), trees.like(returned[1], results)


def finish_for_gradients(loop: Recurrence, carries: list[Value]) -> list[Value]:
    """The last ys are the carries as they enter each step. Unless a gradient uses them, they go."""
    loop.ys += carries
    return loop.finish()


def _as_value(leaf: Any, values: list[Value]) -> Value:
    """As everywhere, nothing becomes float64 unasked."""
    if isinstance(leaf, Value | Dim) or as_numbers(leaf).dtype != dtypes.FLOAT64:
        return as_value(leaf, values[0])
    return as_value(leaf, values[0], result_type([*values, leaf]))


def _length(sequences: list[Value], length: Any) -> Any:
    if length is not None:
        return as_size(length)
    if not sequences:
        raise Error("give xs, or a length")
    return sequences[0].shape[0] if sequences[0].ndim else 0


def _next(new: Any, old: Value) -> Value:
    return as_value(new, old, None if isinstance(new, Value) else old.dtype)
