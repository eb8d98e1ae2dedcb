"""`train.optimizer` of a model file, with its schedules and its groups. See docs/optimizers.md."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from graphc.errors import Error, unknown
from graphc.frontends.declarations import as_flag, as_list, check_keys
from graphc.frontends.document import shown
from graphc.model.graph import Graph
from graphc.ops.params import selected_params
from graphc.optim import rules
from graphc.optim.optimizer import Optimizer
from graphc.optim.schedules import SCHEDULES, RateSchedule

_T = TypeVar("_T")


def optimizer_of(graph: Graph, spec: Any) -> Optimizer:
    rule, options = _looked_up("optimizer", rules.BY_NAME, spec)
    options = _with_rate(graph, options)
    if (groups := options.pop("param_groups", None)) is not None:
        options["param_groups"] = [_group(graph, rule, each) for each in as_list(groups)]
    return rule(**options)


def _group(graph: Graph, rule: Callable[..., Optimizer], spec: Any) -> dict[str, Any]:
    if not isinstance(spec, Mapping):
        raise Error(f"each of param_groups has keys and values, not {shown(spec)}")
    group = _with_rate(graph, spec)
    selected_params(graph, group.get("params"))  # so that a mistake is reported with its line
    as_flag(group.get("trainable", True), "trainable")
    if "optimizer" in group:
        group["optimizer"] = optimizer_of(graph, group["optimizer"])
        rule = type(group["optimizer"])
    check_keys(rule, group, also=["params", "trainable", "optimizer"])
    return group


def _with_rate(graph: Graph, options: Mapping[str, Any]) -> dict[str, Any]:
    """Read an `lr` that names a node, or describes a schedule."""
    if isinstance(lr := options.get("lr"), str | Mapping):
        return {**options, "lr": graph[lr] if isinstance(lr, str) else _schedule(lr)}
    return dict(options)


def _schedule(spec: Any) -> RateSchedule:
    make, options = _looked_up("schedule", SCHEDULES, spec)
    if "schedules" in options:
        options["schedules"] = list(map(_schedule, as_list(options["schedules"])))
    if isinstance(scales := options.get("boundaries_and_scales"), Mapping):  # keys are read as text
        steps = (int(x) if x.isdecimal() and len(x) < 20 else x for x in scales)
        options["boundaries_and_scales"] = dict(zip(steps, scales.values(), strict=True))
    return make(**options)


def _looked_up(
    what: str, table: Mapping[str, Callable[..., _T]], spec: Any
) -> tuple[Callable[..., _T], dict[str, Any]]:
    """Return the function that a spec's `op` names, and the spec's other keys, which fit it."""
    options = dict(spec) if isinstance(spec, Mapping) else {"op": spec}
    if (name := str(options.pop("op", None)).lower()) not in table:
        raise unknown(what, name, table)
    check_keys(table[name], options)
    try:
        inspect.signature(table[name]).bind(**options)
    except TypeError as error:
        raise Error(f"{name}: {error}") from None
    return table[name], options
