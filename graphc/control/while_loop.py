"""`while_loop`, as a scan that also carries whether it goes on."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from graphc import trees
from graphc.control.branches import as_truth, gated, predicate_of
from graphc.errors import Error
from graphc.ir.site import Site, user_line
from graphc.ir.types import as_size, same_shape
from graphc.ops.branching import LoopEntry, branch, loop_condition
from graphc.ops.core import Value
from graphc.ops.scan import ENDLESS, as_carry, leaf_as_value, scan


def while_loop(
    cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, *, max_steps: Any = None
) -> Any:
    """Applies `body(state) -> state` for as long as `cond(state)` holds, and returns the state.

    The device decides. The state may be a value, or a tuple, list or dict. With `max_steps` the
    loop ends there at the latest, and has gradients.

    >>> x = graphc.Graph().constant(1)
    >>> int(graphc.compile(graphc.while_loop(lambda x: x < 100, lambda x: 3 * x, x), on="cpu")())
    243
    """
    values = [leaf for leaf in trees.leaves(init) if isinstance(leaf, Value)]
    site = (values and values[0].graph.site) or Site("while_loop", user_line())
    if strays := [each for each in (cond, body) if not callable(each)]:
        raise site.error(f"cond and body must be functions, not {type(strays[0]).__name__}")
    if not values:
        raise site.error("init needs a value of a graph; g.constant(...) makes one from an array")
    graph, outer = values[0].graph, values[0].graph.site
    with graph.building(site, values):
        length = ENDLESS if max_steps is None else as_size(max_steps)
        if max_steps is not None and isinstance(length, int) and not 0 <= length < ENDLESS:
            raise Error(f"max_steps must be from 0 to {ENDLESS - 1}, not {length}")
        state = [leaf_as_value(leaf, values) for leaf in trees.leaves(init)]

    def traced(function: Callable[[Any], Any], state: list[Value]) -> Any:
        """Leave the site, so that the function's own lines are blamed for its errors."""
        with nullcontext() if outer else graph.unattributed():
            return function(trees.like(init, state))

    def holds(state: list[Value]) -> Value:
        return as_truth(traced(cond, state), values[0], "the condition")

    def step(carry: list[Value], _: None) -> tuple[list[Value], None]:
        went_on, *old = carry
        predicate, first = predicate_of(went_on, went_on), len(graph.values)
        if (returned := trees.leaves_like(init, traced(body, old))) is None:
            raise Error("the body must return a state with the structure of init")
        new = list(map(_next, returned, old))
        taken = gated(predicate, True, [holds(new), *new], first)
        goes_on, *new = (branch(predicate, *pair) for pair in zip(taken, carry, strict=True))
        return [loop_condition(goes_on, went_on), *new], None

    with graph.building(site):
        (_, *last), _ = scan(step, [graph.apply(LoopEntry(), holds(state)), *state], length=length)
        return trees.like(init, last)


def _next(returned: Any, old: Value) -> Value:
    if (new := as_carry(returned, old)).dtype != old.dtype or not same_shape(new.shape, old.shape):
        raise Error(f"a part of the state enters the body as {old.type}, and leaves as {new.type}")
    return new
