"""A model declared with networkx alone."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import networkx as nx

from graphc.errors import Error
from graphc.frontends.blocks import Expander
from graphc.frontends.building import build
from graphc.frontends.control import NESTING
from graphc.frontends.declarations import Declaration, as_list
from graphc.ir.site import Site, user_line
from graphc.model.graph import Graph
from graphc.ops.vocabulary import VOCABULARY


def from_networkx(declared: nx.DiGraph[Any], *, seed: int | None = None) -> Graph:
    """Build a graph from a networkx graph of declared nodes.

    A node's attributes are the keys of a model file's node. An edge's `slot` numbers the operand.

    >>> import networkx as nx
    >>> declared = nx.DiGraph([("x", "y")])
    >>> declared.add_nodes_from([("x", {"op": "input", "shape": [2]}), ("y", {"op": "relu"})])
    >>> graphc.compile(graphc.from_networkx(declared)["y"], on="cpu")(x=[-1, 2]).numpy()
    array([0., 2.], dtype=float32)
    """
    place = user_line()
    if not isinstance(declared, nx.DiGraph):
        raise Error(f"{place}: expected a DiGraph or a MultiDiGraph, not {type(declared).__name__}")
    declarations = []
    for node, attributes in declared.nodes(data=True):
        options = dict(attributes)
        op, listed = options.pop("op", None), options.pop("in", None)
        try:
            # A scan names what it uses, and the edges into it only show that.
            is_nesting = isinstance(op, str) and op in NESTING and op not in VOCABULARY
            operands = [] if is_nesting else _operands(declared, node, listed)
        except Error as error:
            raise Site(str(op), place, str(node)).error(error) from None
        declarations.append(Declaration(str(node), place, op, operands, options))
    graph = Graph(declared.graph.get("seed", 0) if seed is None else seed)
    build(graph, Expander().expanded(declarations))
    return graph


def _operands(declared: nx.DiGraph[Any], node: Hashable, listed: Any) -> list[Any]:
    edges = [
        (str(source), edge.get("slot")) for source, _, edge in declared.in_edges(node, data=True)
    ]
    if listed is not None:
        operands = as_list(listed)
        names = {operand for operand in operands if isinstance(operand, str)}
        names |= {name.rpartition(".")[0] for name in names}
        if strays := [source for source, _ in edges if source not in names]:
            raise Error(f"there is an edge from {strays[0]!r}, which `in` does not list")
        return operands
    if len(edges) == 1 and edges[0][1] is None:
        return [edges[0][0]]
    by_slot = {slot: source for source, slot in edges}
    if by_slot.keys() != set(range(len(edges))):
        found = ", ".join(f"{source!r} has slot {slot!r}" for source, slot in edges)
        raise Error(f"its edges need the slots {list(range(len(edges)))}, one each, but {found}")
    return [by_slot[slot] for slot in range(len(edges))]
