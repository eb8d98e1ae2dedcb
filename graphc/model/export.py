"""A graph as plain networkx, in the form that `from_networkx` reads."""

from __future__ import annotations

from typing import Any

import networkx as nx
import numpy as np

from graphc.ir.dims import Dim
from graphc.ops.builder import Builder
from graphc.ops.creation import Input, State
from graphc.ops.value import Value


def to_networkx(graph: Builder, params: Any) -> nx.MultiDiGraph[str]:
    """Named nodes keep their names. The others are called after their op and number."""
    names: dict[int, list[str]] = {}
    for name, value in [*graph.states.items(), *graph.names.items()]:
        if name not in names.setdefault(value.node, []):
            names[value.node].append(name)
    exported: nx.MultiDiGraph[str] = nx.MultiDiGraph(seed=graph.seed)
    keys: list[str] = []
    for value in graph.values:
        unnamed = f"{value.op.name}_{value.node}"
        while unnamed in graph.names:
            unnamed += "_"
        key, *aliases = names.get(value.node, [unnamed])
        keys.append(key)
        exported.add_node(key, op=value.op.name, **_attributes(value, params))
        for slot, operand in enumerate(value.operands):
            exported.add_edge(keys[operand.node], key, key=slot, slot=slot)
        for alias in aliases:
            exported.add_node(alias, op="identity")
            exported.add_edge(key, alias, key=0, slot=0)
    return exported


def _attributes(value: Value, params: Any) -> dict[str, Any]:
    attributes = value.op.arguments
    if isinstance(op := value.op, Input | State):
        attributes = {"shape": op.shape, "dtype": op.dtype}
    if isinstance(op, State) and op.key in params:
        attributes["value"] = params[op.key].numpy()
        attributes["trainable"] = value.graph.variables[op.key].trainable
    elif isinstance(op, State):
        attributes["value"] = value.graph.variables[op.key].initial()
    attributes = attributes | (
        {} if value.site.context is None else {"context": value.site.context}
    )
    return {key: _plain(key, item) for key, item in attributes.items()}


def _plain(key: str, item: Any) -> Any:
    if key == "shape":
        return tuple(str(size) if isinstance(size, Dim) and size.is_name else size for size in item)
    return item.name if isinstance(item, np.dtype) else item
