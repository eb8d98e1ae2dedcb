"""Building a graph from declared nodes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import networkx as nx

from graphc.errors import Error, unknown
from graphc.frontends.control import NESTING
from graphc.frontends.declarations import (
    SETTING_KEYS,
    TAKES_GRAPH,
    Declaration,
    NestedNodes,
    as_flag,
    check_keys,
    source_of,
)
from graphc.frontends.document import shown
from graphc.model.graph import Graph
from graphc.ops.core import Value
from graphc.ops.operation import values_in
from graphc.ops.vocabulary import VOCABULARY
from graphc.trees import leaves

LooseEnds: TypeAlias = dict[tuple[str, str], list[Value]]  # their results, by block and node


@dataclass
class _Namespace:
    """The names in a graph, a block or a scan's body. Only a body sees the enclosing names."""

    graph: Graph
    loose_ends: LooseEnds
    path: str = ""  # what stands before a node's name in the graph
    owner: str = ""  # and before the names of its params,
    block: str = ""  # or before the `name` that it gives them itself
    around: _Namespace | None = None
    is_in_scan: bool = False
    own: dict[str, Any] = field(default_factory=dict)

    def of_scan(self, name: str) -> _Namespace:
        path, owner = f"{self.path}{name}.", f"{self.owner}{name}."
        return replace(self, path=path, owner=owner, around=self, is_in_scan=True, own={})

    def of_block(self, name: str, given: Any) -> _Namespace:
        path, owner = f"{self.path}{name}.", f"{self.owner_name(name, given)}."
        return replace(self, path=path, owner=owner, block=owner, around=None, own={})

    def owner_name(self, name: str, given: Any) -> str:
        """Return the prefix of a node's param names. `given` is its `name` key, if any."""
        if given is not None and (not isinstance(given, str) or not given):
            raise Error(f"name must be a name, not {shown(given)}")
        return self.owner + name if given is None else self.block + given

    def find(self, operand: Any) -> Any:
        if not isinstance(operand, str):
            return operand
        if operand in self.own:
            return self.own[operand]
        if self.owner + operand in self.graph.states:  # a layer's param
            return self.graph.states[self.owner + operand]
        if self.around is None:
            raise unknown("value", operand, self.own)
        return self.around.find(operand)

    def define(self, name: str, value: Value) -> None:
        self.own[name] = value if self.is_in_scan else value.named(self.path + name)


def build(graph: Graph, declarations: Sequence[Declaration]) -> LooseEnds:
    """Add expanded declarations to `graph`. Return the results that blocks leave unused."""
    _build(scope := _Namespace(graph, {}), declarations)
    return scope.loose_ends


def _build(scope: _Namespace, declarations: Sequence[Declaration]) -> dict[str, Any]:
    """Build the nodes of one namespace, and return each node's results by name."""
    graph, results = scope.graph, {}
    for declared in _in_order(scope, declarations):
        name, site = declared.name, replace(declared.site, name=scope.path + declared.name)
        with graph.building(site):
            operands = list(map(scope.find, declared.operands))
            found = {key: scope.find(each) for key, each in declared.keyword_operands.items()}
            declared = replace(declared, options={**declared.options, **found})
            pin = declared.options.get("context")
            pinned = nullcontext() if pin is None else graph.context(pin)
            is_recomputed = as_flag(declared.options.get("recompute", False), "recompute")
            recomputed = graph.recompute() if is_recomputed else nullcontext()
        with graph.building(site, values_in(operands)), pinned, recomputed:
            if declared.body is None:
                result = _call(scope, declared, operands)
            elif not declared.body.outputs:
                result = _nesting(scope, declared, declared.body)
            else:
                result = _block(scope, declared, declared.body, operands)
            if isinstance(result, Value):
                scope.define(name, result)
            else:
                named = result.items() if isinstance(result, dict) else enumerate(leaves(result))
                for key, value in named:
                    scope.define(f"{name}.{key}", value)
        results[name] = result
        is_untyped = declared.op == "constant" and declared.options.keys() == {"value"}
        if is_untyped and isinstance(number := declared.options["value"], int | float):
            scope.own[name] = number  # which takes the type of the value that it meets
            del results[name]
    return results


def _nesting(scope: _Namespace, declared: Declaration, body: NestedNodes) -> dict[str, Value]:
    def step(given: dict[str, Value]) -> Callable[[Any], Any]:
        inside = scope.of_scan(declared.name)
        inside.own |= given
        with scope.graph.unattributed():
            _build(inside, body.nodes)
        return inside.find

    return NESTING[declared.op].of(declared.options).build(scope.graph, scope.find, step)


def _block(
    scope: _Namespace, declared: Declaration, body: NestedNodes, operands: Sequence[Any]
) -> Value | dict[str, Value]:
    graph, inside = scope.graph, scope.of_block(declared.name, declared.options.get("name"))
    inside.own |= zip(body.inputs, operands, strict=True)
    with graph.unattributed():
        built = _build(inside, body.nodes)
    for name in (name for name in built if name in body.loose_ends):
        scope.loose_ends.setdefault((declared.op, name), []).extend(leaves(built[name]))
    scope.own |= {f"{declared.name}.{x}": inside.own[x] for x in inside.own.keys() - body.inputs}
    found = {name: inside.find(name) for name in body.outputs}
    results = {name: x if isinstance(x, Value) else graph.constant(x) for name, x in found.items()}
    return results if len(results) > 1 else results[body.outputs[0]]


def _call(scope: _Namespace, declared: Declaration, operands: list[Any]) -> Any:
    graph, function = scope.graph, VOCABULARY[declared.op]
    check_keys(function, declared.options, also=SETTING_KEYS)
    options = {key: x for key, x in declared.options.items() if key not in SETTING_KEYS}
    signature = inspect.signature(function)
    first = next(iter(signature.parameters))
    if "name" in signature.parameters:
        options["name"] = scope.owner_name(declared.name, options.get("name"))
    if declared.op == "param" and scope.block and options["name"] in graph.states:
        return graph.states[options["name"]]  # uses of a block under one name share it
    if first in TAKES_GRAPH:
        operands = [graph, *operands]
    elif operands and not values_in(operands):
        operands = [graph.constant(operands[0]), *operands[1:]]
    if first == "subscripts":  # a key in a file, where a string under `in` would name a node
        operands = [options.pop(first, None), *operands]
    elif first == "arrays" and signature.parameters[first].kind != inspect.Parameter.VAR_POSITIONAL:
        operands = [operands]
    try:
        call = signature.bind(*operands, **options)
    except TypeError as error:
        takes = ", ".join(name for name in signature.parameters if name not in TAKES_GRAPH)
        raise Error(f"{error}; {declared.op} takes {takes}") from None
    for name, argument in call.arguments.items():
        if signature.parameters[name].annotation == "Value" and not isinstance(argument, Value):
            call.arguments[name] = graph.constant(argument)
    try:
        return function(*call.args, **call.kwargs)
    except (TypeError, ValueError, ArithmeticError, LookupError) as error:
        raise Error(f"an argument has the wrong type or size: {error}") from None
    except MemoryError:
        raise Error("there is not enough memory for it") from None


def _in_order(scope: _Namespace, declarations: Sequence[Declaration]) -> list[Declaration]:
    """Sort declarations topologically, keeping the declared order wherever it is valid."""

    def mistake(declared: Declaration, problem: object) -> Error:
        return replace(declared.site, name=scope.path + declared.name).error(problem)

    by_name: dict[str, Declaration] = {}
    for declared in declarations:
        if (first := by_name.setdefault(declared.name, declared)) is not declared:
            raise mistake(declared, f"the name is taken, at {first.place}")
    needs: nx.DiGraph[str] = nx.DiGraph()
    needs.add_nodes_from(by_name)
    for declared in declarations:
        for operand in _names_needed(declared):
            if operand not in scope.own and (source := source_of(operand, by_name)):
                needs.add_edge(source, declared.name)
            elif operand not in scope.own and scope.around is None:
                raise mistake(declared, unknown("node", operand, [*scope.own, *by_name]))
    rank: Mapping[str, int] = {name: number for number, name in enumerate(by_name)}
    try:
        return [by_name[name] for name in nx.lexicographical_topological_sort(needs, rank.get)]
    except nx.NetworkXUnfeasible:
        cycle = [source for source, _ in nx.find_cycle(needs)]
        path = " -> ".join([*cycle, cycle[0]])
        raise mistake(by_name[cycle[0]], f"the nodes form a cycle: {path}") from None


def _names_needed(declared: Declaration) -> Iterator[str]:
    yield from (operand for operand in declared.operands if isinstance(operand, str))
    yield from declared.keyword_operands.values()
    if declared.body and not declared.body.outputs:
        in_body = (name for node in declared.body.nodes for name in _names_needed(node))
        yield from NESTING[declared.op].of(declared.options).outside_names(in_body)
