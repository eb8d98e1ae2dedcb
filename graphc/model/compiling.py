"""`compile`: checking what a program is to compute."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from graphc import trees
from graphc.errors import Error, unknown
from graphc.ir.arguments import typed
from graphc.ir.site import Site, user_line
from graphc.model.graph import Graph
from graphc.model.program import Program
from graphc.model.signature import check_not_escaped
from graphc.ops.core import Value
from graphc.ops.creation import State
from graphc.ops.linalg import checked_precision
from graphc.ops.promotion import as_value
from graphc.passes.specialize import Setting

PARALLELISMS = "data", "fully_sharded"
_LARGE_BYTES = 64 << 10  # from which a param that is not trained is fully sharded too


@typed
def compile(
    outputs: Any,
    *,
    updates: Mapping[Any, Any] | None = None,
    on: Any = None,
    parallel: str | None = None,
    training: bool | None = None,
    precision: str | None = None,
    dynamic: Any = None,
    batch_invariant: bool = False,
    debug: bool = False,
) -> Program:
    """Return a program that computes `outputs` and gives each param in `updates` its new value.

    `outputs` is a value, or a tuple, list or dict of them. Outputs and updates all read the old
    params. `training` switches on dropout, and defaults to whether there are updates.
    With several contexts, `parallel="data"` gives each a share of the size named `batch`.
    `parallel="fully_sharded"` also splits the params, their gradients and the optimizer's state.
    With several ranks, each passes its own rows, and all must compile and call alike.
    `precision` applies to the matrix products that have none of their own.
    `dynamic={"time": 512}` makes one plan for every `time` up to 512. Sizes that are only named,
    or with True all, share a plan for each doubling.
    With `batch_invariant`, a row's results have the same bits whatever the other rows are.
    With `debug`, a call that makes a NaN is undone, and raises an error that names the node.

    >>> g = graphc.Graph()
    >>> w = g.param("w", np.float32([1, 2]))
    >>> step = graphc.compile(w.sum(), updates={w: w + g.input("x", (2,))}, on="cpu")
    >>> float(step(x=[10, 20])), float(step(x=[0, 0]))
    (3.0, 33.0)
    """
    site = Site("compile", user_line())
    if parallel not in (None, *PARALLELISMS):
        raise site.error(unknown("kind of parallelism", parallel, PARALLELISMS))
    if not isinstance(updates := {} if updates is None else updates, Mapping):
        raise site.error("updates must map params to their new values")
    if strays := [leaf for leaf in trees.leaves(outputs) if not isinstance(leaf, Value)]:
        raise site.error(f"an output must be a value of a graph, not {type(strays[0]).__name__}")
    values = [
        x for x in (*trees.leaves(outputs), *updates, *updates.values()) if isinstance(x, Value)
    ]
    if not values or not isinstance(graph := values[0].graph, Graph):
        raise site.error("there is nothing to compute")
    if any(value.graph is not graph for value in values):
        raise site.error("the values belong to different graphs")
    check_not_escaped(values)
    with graph.building(site):
        precision = checked_precision(precision) or "float32"
        checked = dict(_checked_update(graph, param, new) for param, new in updates.items())
    training = bool(updates if training is None else training)
    results = [value.node for value in (*trees.leaves(outputs), *checked.values())]
    graph.cautions.give(graph.dag, results, [graph.states[x].node for x in checked], training)
    setting = Setting({}, training, precision, splits_batch=bool(parallel))
    setting = replace(setting, is_batch_invariant=bool(batch_invariant))
    if parallel == "fully_sharded":
        params = ((name, graph.variables[name]) for name in graph.store.param_names)
        split = (name for name, x in params if x.trainable or x.type.nbytes >= _LARGE_BYTES)
        setting = replace(setting, fully_sharded=frozenset(split))
    return Program(graph, outputs, checked, on, setting, bool(debug), dynamic)


def _checked_update(graph: Graph, param: Any, new: Any) -> tuple[str, Value]:
    if isinstance(param, str):
        if param not in graph.states:
            raise unknown("param", param, graph.params)
        param = graph.states[param]
    if not isinstance(param, Value) or not isinstance(op := param.op, State):
        raise Error(f"only params can be updated, not {param!r}")
    new = new if isinstance(new, Value) else as_value(new, param, param.dtype)
    if new.type != param.type:
        raise Error(f"{op.key!r} is {param.type}, but its update is {new.type}")
    return op.key, new
