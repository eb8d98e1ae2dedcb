"""A graph as plain networkx, in the form that `from_networkx` reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import networkx as nx
import numpy as np

from graphc.ir import dtypes
from graphc.ir.dims import Dim
from graphc.ir.state import Role
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Input, State
from graphc.ops.formula import Elementwise
from graphc.ops.passing import Cast
from graphc.ops.quantization import Quantized
from graphc.ops.random import Uniform
from graphc.ops.scan import Carry, Scan, ScanParts, ScanSlice, ScanStep
from graphc.ops.tuples import GetTupleElement, TupleOp, producer_of
from graphc.ops.vocabulary import VOCABULARY

_PARTS_OF_SCANS = (ScanSlice, Carry, GetTupleElement, Scan, ScanStep)


def to_networkx(
    graph: Builder, params: Any, outputs: Mapping[str, Value] | None = None
) -> nx.MultiDiGraph[str]:
    """Export a graph. Named nodes keep their names; others are called by their op and number.

    With `params` None, params have no values. `outputs` are further names.
    """
    names: dict[int, list[str]] = {}
    named = graph.names | dict(outputs or {})
    for name, value in [*graph.states.items(), *named.items()]:
        if name not in names.setdefault(value.node, []):
            names[value.node].append(name)
    keys: dict[Value, str] = {}
    for value in graph.values:
        unnamed = f"{producer_of(value).op.name}_{value.node}"
        while unnamed in named:
            unnamed += "_"
        keys[value] = names.setdefault(value.node, [unnamed])[0]

    exported: nx.MultiDiGraph[str] = nx.MultiDiGraph(seed=graph.seed)
    writer = _NodeWriter(keys, params)
    left_out = _internal_nodes(graph, named.values())
    for value in (
        x for x in graph.values if not x.loops and x.node not in left_out and _is_shown(x)
    ):
        key, *aliases = names[value.node]
        exported.add_node(key, **writer.attributes(value))
        if isinstance(op := value.op, Scan):
            loop = ScanParts.of(graph, op, value.operands)
            xs = (each.operands[0] for each in loop.body() if loop.is_slice(each))
            exported.add_edges_from((keys[x], key) for x in (*loop.inits, *xs, *loop.captured()))
        else:
            for slot, operand in enumerate(_operands(value)):
                exported.add_edge(keys[operand], key, key=slot, slot=slot)
        for alias in aliases:
            exported.add_node(alias, op="identity")
            exported.add_edge(key, alias, key=0, slot=0)
    return exported


def _internal_nodes(graph: Builder, named: Iterable[Value]) -> set[int]:
    """Find optimizers' state and ops outside the vocabulary, and all that depends on them."""
    roots = [x for name, x in graph.states.items() if Role.of(name) is not Role.PARAM]
    unlisted = (x for x in graph.values if x.op.name not in VOCABULARY)
    roots += [x for x in unlisted if not isinstance(x.op, _PARTS_OF_SCANS)]
    internal = graph.dag.affected_by(value.node for value in roots)
    for value in named:
        if value.node in internal:
            raise value.site.error("networkx cannot show it, since it needs an internal op")
    return internal


class _NodeWriter:
    def __init__(self, keys: Mapping[Value, str], params: Any) -> None:
        self._keys, self._params = keys, params
        self._streams: set[str] = set()

    def attributes(self, value: Value) -> dict[str, Any]:
        op, keys = value.op, self._keys
        if isinstance(op, GetTupleElement):
            source = value.operands[0].op
            assert isinstance(source, TupleOp)
            if isinstance(source, Scan):
                return {"op": "identity", "in": [f"{keys[value.operands[0]]}.result{op.number}"]}
            return {"op": source.name, **source.element_arguments(op.number), **_pin(value)}
        if isinstance(op, Scan):
            return self._scan(ScanParts.of(value.graph, op, value.operands))
        if isinstance(op, Uniform):
            if op.stream in self._streams:
                raise value.site.error(
                    "networkx cannot show a gradient that repeats a scan's draws"
                )
            self._streams.add(op.stream)
        return {"op": op.name, **_attributes(value, self._params)}

    def _scan(self, loop: ScanParts) -> dict[str, Any]:
        keys, count = self._keys, len(loop.inits)
        xs, nodes = {}, {}
        for value in (x for x in loop.body() if x.loops <= {loop.loop, *loop.around}):
            if (number := loop.number_of(value)) is not None:
                nodes[keys[value]] = {"op": "identity", "in": [f"result{number}"]}
            elif loop.is_slice(value):
                xs[keys[value]] = keys[value.operands[0]]
            elif _is_shown(value) and not _counts_steps(value):
                operands = [] if isinstance(value.op, Uniform) else _operands(value)
                listed = {} if isinstance(value.op, Scan) else {"in": [keys[x] for x in operands]}
                nodes[keys[value]] = listed | self.attributes(value)
        ys = {
            f"result{n}": {"op": "identity", "in": [keys[y]]} for n, y in enumerate(loop.ys, count)
        }
        return {
            "op": "scan",
            "carry": {f"result{n}": keys[init] for n, init in enumerate(loop.inits)},
            "xs": xs,
            "nodes": nodes | ys,
            "next": {f"result{n}": keys[new] for n, new in enumerate(loop.nexts)},
            "ys": list(ys),
            "length": _plain("shape", [loop.length])[0],
            "reverse": loop.reverse,
        }


def _is_shown(value: Value) -> bool:
    """A file names each result of a tuple by an op of its own. Only a scan appears as a whole."""
    return isinstance(value.op, Scan) or not isinstance(value.op, TupleOp)


def _operands(value: Value) -> list[Value]:
    if isinstance(value.op, Quantized):
        return [value.graph.quantized[value.op.key]]
    return (value if _is_shown(producer := producer_of(value)) else producer).operands


def _counts_steps(value: Value) -> bool:
    """Whether it only counts steps, which a declared scan does by itself for its draws."""
    if not isinstance(value.op, Elementwise | Cast):
        return isinstance(value.op, ScanStep)
    return value.dtype in dtypes.INTEGERS and any(map(_counts_steps, value.operands))


def _attributes(value: Value, params: Any) -> dict[str, Any]:
    attributes = value.op.arguments
    if isinstance(op := value.op, Input | State):
        attributes = {"shape": op.shape, "dtype": op.dtype}
    if isinstance(op, State) and Role.of(op.key) is Role.PARAM:
        attributes |= {} if params is None else {"value": params[op.key].numpy()}
        attributes["trainable"] = value.graph.variables[op.key].trainable
        attributes |= {} if value.graph.variables[op.key].persistent else {"persistent": False}
    elif isinstance(op, State):
        attributes["value"] = value.graph.variables[op.key].initial()
    return {key: _plain(key, item) for key, item in attributes.items()} | _pin(value)


def _pin(value: Value) -> dict[str, Any]:
    return {} if value.site.context is None else {"context": value.site.context}


def _plain(key: str, item: Any) -> Any:
    if key == "shape":
        return tuple(str(size) if isinstance(size, Dim) and size.is_name else size for size in item)
    return item.name if isinstance(item, np.dtype) else item
