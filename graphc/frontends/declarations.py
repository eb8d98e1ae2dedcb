"""Building a graph from declared nodes, which is what networkx graphs and model files both hold."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import networkx as nx

import graphc.nn  # noqa: F401 (its layers enter the vocabulary)
from graphc.errors import Error, unknown
from graphc.frontends.scans import ScanDeclaration
from graphc.ir.site import Site
from graphc.model.graph import Graph
from graphc.ops.operation import VOCABULARY, values_in
from graphc.ops.value import Value
from graphc.trees import leaves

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

    @property
    def keyword_operands(self) -> dict[str, str]:
        """The options that name a node."""
        if not isinstance(self.op, str) or self.op not in VOCABULARY:
            return {}
        annotations = inspect.unwrap(VOCABULARY[self.op]).__annotations__
        named = ((key, name) for key, name in self.options.items() if isinstance(name, str))
        return {key: name for key, name in named if annotations.get(key) == "Operand"}


def declarations_in(nodes: Mapping[str, Any], place: str) -> Iterator[Declaration]:
    """Of a mapping from names to nodes. One that was read from a file knows their lines."""
    for name, node in nodes.items():
        own_place = getattr(nodes, "places", {}).get(name, place)
        if not isinstance(node := {} if node is None else node, Mapping):
            raise Error(f"{own_place}: {name}: expected keys and values, not {node!r}")
        options = dict(node)
        op, operands = options.pop("op", None), options.pop("in", [])
        operands = operands if isinstance(operands, list) else [operands]
        yield Declaration(str(name), own_place, op, operands, options)


class _Scope:
    """The names of a graph, or those of a scan's body, which hide the ones around them."""

    def __init__(self, graph: Graph, around: _Scope | None = None, prefix: str = "") -> None:
        self.graph, self.around, self.prefix = graph, around, prefix
        self.own: dict[str, Any] = {}

    def find(self, operand: Any) -> Any:
        if not isinstance(operand, str):
            return operand
        if operand in self.own:
            return self.own[operand]
        if self.around is None or self.prefix + operand in self.graph.states:  # a layer's param
            return self.graph[self.prefix + operand]
        return self.around.find(operand)

    def define(self, name: str, value: Value) -> None:
        self.own[name] = value if self.around else value.named(name)


def build(graph: Graph, declarations: Sequence[Declaration]) -> None:
    _build(_Scope(graph), declarations)


def _build(scope: _Scope, declarations: Sequence[Declaration]) -> None:
    graph, by_name = scope.graph, dict[str, Declaration]()
    for declared in declarations:
        if (first := by_name.setdefault(declared.name, declared)) is not declared:
            raise declared.site.error(f"the name is taken, at {first.place}")
    for declared in _in_order(by_name, is_body=scope.around is not None):
        name, declared = declared.name, replace(declared, name=scope.prefix + declared.name)
        with graph.building(declared.site):
            operands = list(map(scope.find, declared.operands))
            found = {key: scope.find(each) for key, each in declared.keyword_operands.items()}
            declared = replace(declared, options={**declared.options, **found})
            pin = declared.options.get("context")
            pinned = nullcontext() if pin is None else graph.context(pin)
        with graph.building(declared.site, values_in(operands)), pinned:
            result = (
                _scan(scope, declared)
                if declared.op == "scan"
                else _call(graph, declared, operands)
            )
            if isinstance(result, Value):
                scope.define(name, result)
            else:
                named = result.items() if isinstance(result, dict) else enumerate(leaves(result))
                for key, value in named:
                    scope.define(f"{name}.{key}", value)
        is_untyped = declared.op == "constant" and declared.options.keys() == {"value"}
        if is_untyped and isinstance(number := declared.options["value"], int | float):
            scope.own[name] = number  # which takes the type of the value that it meets


def _scan(scope: _Scope, declared: Declaration) -> dict[str, Value]:
    if declared.operands:
        raise Error("a scan takes its operands under `carry` and `xs`, and not under `in`")
    graph, scan = scope.graph, ScanDeclaration.of(declared.options)

    def body(given: dict[str, Value]) -> Callable[[Any], Any]:
        inside = _Scope(graph, scope, f"{declared.name}.")
        inside.own |= given
        with graph.unattributed():
            _build(inside, list(declarations_in(scan.nodes, declared.place)))
        return inside.find

    return scan.build(graph, scope.find, body)


def _names_needed(declared: Declaration) -> Iterator[str]:
    yield from (operand for operand in declared.operands if isinstance(operand, str))
    yield from declared.keyword_operands.values()
    if declared.op == "scan":
        try:
            scan = ScanDeclaration.of(declared.options)
        except Error as error:
            raise declared.site.error(error) from None
        nodes = declarations_in(scan.nodes, declared.place)
        yield from scan.outside_names(name for node in nodes for name in _names_needed(node))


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


def _in_order(by_name: Mapping[str, Declaration], is_body: bool) -> list[Declaration]:
    """As declared, except that a node follows its operands."""
    needs: nx.DiGraph[str] = nx.DiGraph()
    needs.add_nodes_from(by_name)
    for declared in by_name.values():
        for operand in _names_needed(declared):
            # `parts.0` and `layer.weight` come from the node before the dot.
            source = operand
            while source and source not in by_name:
                source = source.rpartition(".")[0]
            if source in by_name:
                needs.add_edge(source, declared.name)
            elif not is_body:
                raise declared.site.error(unknown("node", operand, by_name))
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
        raise unknown("op", declared.op, [*VOCABULARY, "scan"])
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
