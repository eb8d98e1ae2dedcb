"""Building a graph from declared nodes, which is what networkx graphs and model files both hold."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import networkx as nx

import graphc.nn  # noqa: F401 (its layers enter the vocabulary)
from graphc.errors import Error, unknown
from graphc.ir.site import Site
from graphc.model.graph import Graph
from graphc.ops.operation import VOCABULARY, values_in
from graphc.ops.value import Value

_TAKES_GRAPH = ("graph", "self")
_PLAIN_TYPES: dict[str, tuple[Any, str]] = {
    "bool": (bool, "true or false"),
    "int": (Integral, "a whole number"),
    "float": (Real, "a number"),
    "str": (str, "a name"),
}


@dataclass(frozen=True)
class Declaration:
    name: str
    place: str
    op: Any
    operands: Sequence[Any]  # a string names a node; anything else is a constant
    options: Mapping[str, Any]

    @property
    def site(self) -> Site:
        return Site(str(self.op or "no op"), self.place, self.name)


def build(graph: Graph, declarations: Sequence[Declaration]) -> None:
    by_name: dict[str, Declaration] = {}
    for declared in declarations:
        if (first := by_name.setdefault(declared.name, declared)) is not declared:
            raise declared.site.error(f"the name is taken, at {first.place}")
    numbers: dict[str, Any] = {}  # a bare number takes the type of the value that it meets
    for declared in _in_order(by_name):
        with graph.building(declared.site):
            operands = [
                (numbers[each] if each in numbers else graph[each])
                if isinstance(each, str)
                else each
                for each in declared.operands
            ]
        with graph.building(declared.site, values_in(operands)):
            pin = declared.options.get("context")
            with nullcontext() if pin is None else graph.context(pin):
                result = _call(graph, declared, operands)
            if isinstance(result, Value):
                result.named(declared.name)
            else:
                for number, value in enumerate(result):
                    value.named(f"{declared.name}.{number}")
        is_untyped = declared.op == "constant" and declared.options.keys() == {"value"}
        if is_untyped and isinstance(number := declared.options["value"], int | float):
            numbers[declared.name] = number


def check_keys(
    function: Callable[..., Any], options: Mapping[str, Any], also: Sequence[str] = ()
) -> None:
    """Refuse keys that `function` does not take, and plain values of the wrong type."""
    parameters = inspect.signature(function).parameters
    known = [name for name in parameters if name not in _TAKES_GRAPH]
    for key, option in options.items():
        if key not in (*known, *also):
            raise unknown("key", key, [*known, *also])
        kind, wanted = _PLAIN_TYPES.get(
            parameters[key].annotation if key in known else "", (object, "")
        )
        if not isinstance(option, kind):
            raise Error(f"{key} must be {wanted}, not {option!r}")


def _in_order(by_name: Mapping[str, Declaration]) -> list[Declaration]:
    """As declared, except that a node follows its operands."""
    needs: nx.DiGraph[str] = nx.DiGraph()
    needs.add_nodes_from(by_name)
    for declared in by_name.values():
        for operand in declared.operands:
            if isinstance(operand, str):
                # `parts.0` and `layer.weight` come from the node before the dot.
                source = operand if operand in by_name else operand.rpartition(".")[0]
                if source not in by_name:
                    raise declared.site.error(unknown("node", operand, by_name))
                needs.add_edge(source, declared.name)
    rank = {name: number for number, name in enumerate(by_name)}
    try:
        return [by_name[name] for name in nx.lexicographical_topological_sort(needs, rank.get)]
    except nx.NetworkXUnfeasible:
        cycle = [source for source, _ in nx.find_cycle(needs)]
        path = " -> ".join([*cycle, cycle[0]])
        raise by_name[cycle[0]].site.error(f"the nodes form a cycle: {path}") from None


def _call(graph: Graph, declared: Declaration, operands: list[Any]) -> Any:
    if declared.op is None:
        raise Error("every node needs an op")
    if not isinstance(declared.op, str) or declared.op not in VOCABULARY:
        raise unknown("op", declared.op, VOCABULARY)
    function, options = VOCABULARY[declared.op], dict(declared.options)
    check_keys(function, options, also=["context"])
    options.pop("context", None)
    signature = inspect.signature(function)
    first = next(iter(signature.parameters))
    if "name" in signature.parameters:
        options.setdefault("name", declared.name)
    if first in _TAKES_GRAPH:
        operands = [graph, *operands]
    elif operands and not values_in(operands):
        operands = [graph.constant(operands[0]), *operands[1:]]
    try:
        call = signature.bind(*[operands] if first == "arrays" else operands, **options)
    except TypeError as error:
        takes = ", ".join(name for name in signature.parameters if name not in _TAKES_GRAPH)
        raise Error(f"{error}; {declared.op} takes {takes}") from None
    for name, argument in call.arguments.items():
        if signature.parameters[name].annotation == "Value" and not isinstance(argument, Value):
            call.arguments[name] = graph.constant(argument)
    try:
        return function(*call.args, **call.kwargs)
    except (TypeError, ValueError, OverflowError) as error:
        raise Error(f"an argument has the wrong type: {error}") from None
