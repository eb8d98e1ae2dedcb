"""`cond`, and tracing a function as one side of a branch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from graphc import trees
from graphc.autodiff.remat import region_of
from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.site import Site, user_line
from graphc.ir.types import same_shape
from graphc.ops.branching import Predicate, branch, entering
from graphc.ops.core import Value
from graphc.ops.creation import Input, State
from graphc.ops.movement import reshape
from graphc.ops.promotion import as_value
from graphc.ops.scan import as_carry, leaf_as_value


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """Applies `if_true(*operands)` if the scalar `predicate` holds, and else `if_false`.

    The device decides, and the other branch's NaNs and bad indices do not matter. Both must
    return the same structure, shapes and types.

    >>> x = graphc.Graph().input("x", ())
    >>> root = graphc.cond(x > 0, graphc.sqrt, graphc.zeros_like, x)
    >>> float(graphc.compile(root, on="cpu")(x=-4))
    0.0
    """
    values = [leaf for leaf in trees.leaves((predicate, operands)) if isinstance(leaf, Value)]
    site = (values and values[0].graph.site) or Site("cond", user_line())
    if strays := [each for each in (if_true, if_false) if not callable(each)]:
        raise site.error(f"a branch must be a function, not {type(strays[0]).__name__}")
    if not values:
        if not isinstance(predicate, bool | int | np.bool_):
            raise site.error("the predicate must be a value of a graph, or a bool")
        return (if_true if predicate else if_false)(*operands)
    graph = values[0].graph
    with graph.building(site, values):
        predicate = predicate_of(predicate, values[0])
        operands = trees.like(operands, [leaf_as_value(x, values) for x in trees.leaves(operands)])

    # Outside the site, so that the branches' own lines are blamed for their errors.
    first = len(graph.values)
    returned = if_true(*operands), if_false(*operands)

    with graph.building(site):
        if (others := trees.leaves_like(*returned)) is None:
            raise Error("both branches must return the same structure")
        pairs = [
            _alike(*pair, values) for pair in zip(trees.leaves(returned[0]), others, strict=True)
        ]
        return trees.like(returned[0], chosen(predicate, pairs, first))


def predicate_of(flag: Any, like: Value) -> Value:
    return like.graph.apply(Predicate(), as_truth(flag, like, "the predicate"))


def chosen(predicate: Value, pairs: Sequence[tuple[Value, Value]], first: int) -> list[Value]:
    """Return one of each pair of the branches' results, which were built from node `first` on."""
    sides = (gated(predicate, side, [x[not side] for x in pairs], first) for side in (True, False))
    return list(map(functools.partial(branch, predicate), *sides))


def as_truth(flag: Any, like: Value, what: str) -> Value:
    """Return one number as a scalar truth value."""
    if isinstance(flag, list | tuple | dict | str) or flag is None:
        raise Error(f"{what} must be one number, not {type(flag).__name__}")
    if (value := as_value(flag, like)).size != 1:
        raise Error(f"{what} must be one number, and is {value.type}")
    return reshape(value, ()).astype(dtypes.BOOL)


def gated(predicate: Value, side: bool, results: Sequence[Value], first: int) -> list[Value]:
    """Build `results` again from node `first` on, as the branch where `predicate` is `side`.

    Unless it is taken, it then sends no gradient to what it uses, and has no effects or faults.
    """
    graph, copies = predicate.graph, dict[Value, Value]()
    is_taken = predicate if side else ~predicate
    pending, inside = list(results), set[Value]()
    while pending:
        value = pending.pop()
        if value.node >= first and not isinstance(value.op, Input | State) and value not in inside:
            inside.add(value)
            pending += value.operands

    def copy_of(x: Value) -> Value:
        if x not in copies:
            copies[x] = entering(predicate, side, x) if x.dtype in dtypes.FLOATS else x
        return copies[x]

    with graph.pinned(None):  # each node keeps the pin that it was traced with
        for region, run in itertools.groupby(sorted(inside, key=lambda x: x.node), region_of):
            with nullcontext() if region is None else graph.recompute():
                for value in run:
                    with graph.building(value.site):
                        copies[value] = _again(value, list(map(copy_of, value.operands)), is_taken)
    return [copies.get(x, x) for x in results]


def _again(value: Value, operands: Sequence[Value], is_taken: Value) -> Value:
    harmless: Value | None = value.op.gated(is_taken, *operands)
    if harmless is not None:
        return harmless
    is_same = all(a is b for a, b in zip(operands, value.operands, strict=True))
    return value if is_same else value.graph.apply(value.op, *operands)


def _alike(a: Any, b: Any, values: list[Value]) -> tuple[Value, Value]:
    """Make values of the branches' results. A plain number takes the other one's type."""
    like = b if isinstance(b, Value) and not isinstance(a, Value) else leaf_as_value(a, values)
    a, b = as_carry(a, like), as_carry(b, like)
    if a.dtype != b.dtype or not same_shape(a.shape, b.shape):
        raise Error(f"one branch returns {a.type}, and the other {b.type}")
    return a, b
