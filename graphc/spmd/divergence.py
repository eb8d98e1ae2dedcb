"""Keeping replicas bit-identical when the ranks' shards differ in size.

Such ranks have different plans, so replicated work may be tiled or fused differently on each, and
round differently. Every path from that work to a replicated result must pass a value that is split
and then all-gathered. Those values are chosen as a minimum cut, by their bytes.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import networkx as nx

from graphc.ir import dtypes
from graphc.ir.dag import Computation, Node
from graphc.ir.types import TupleType
from graphc.ops.collective import Shard
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Like
from graphc.ops.indexing import Scatter
from graphc.ops.movement import reshape
from graphc.ops.reduce import CumulativeSum, Prod, Sum
from graphc.ops.scatter_rows import SegmentSum
from graphc.passes.rewrite import rewrite_nodes
from graphc.passes.rounding import is_arithmetic

_LATENCY_BYTES = 256 << 10  # which a link carries in the time that a collective takes to start
_SOURCE, _SINK = "source", "sink"


def divergent_cut(computation: Computation, repeated: set[int]) -> set[int]:
    """Return the cheapest nodes to exchange, given those that every rank computes whole."""
    dag, results = computation.dag, set(computation.results) & repeated
    read, divergent = set[int](), set[int]()
    for node in reversed(computation.live_nodes()):
        if (node in results or node in read) and not isinstance(dag[node].op, Like):
            read.update(repeated.intersection(dag.operands(node)))
    flow: nx.DiGraph[object] = nx.DiGraph()
    # A node is the edge from its (node, 0) to its (node, 1). Other edges cannot be cut.
    for node in sorted(results | read):
        own, sources = dag[node], divergent.intersection(dag.operands(node))
        is_source = _is_reordered(own) or (node in read and _may_stay_wide(own))
        if not (is_source or sources) or isinstance(own.op, Like):
            continue
        divergent.add(node)
        if is_source:
            flow.add_edge(_SOURCE, (node, 0))
        flow.add_edges_from(((x, 1), (node, 0)) for x in sources)
        can_travel = not (own.loops or isinstance(own.type, TupleType))
        cost = {"capacity": own.type.nbytes + _LATENCY_BYTES} if can_travel else {}
        flow.add_edge((node, 0), (node, 1), **cost)
        if node in results:
            flow.add_edge((node, 1), _SINK)
    if _SINK not in flow:
        return set()
    _, (before, after) = nx.minimum_cut(flow, _SOURCE, _SINK)
    return {node for node in divergent if (node, 0) in before and (node, 1) in after}


def with_exchanges(computation: Computation, nodes: Container[int]) -> Computation:
    """Return the computation in which each of these nodes is split and then gathered."""

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Value | None:
        if node not in nodes:
            return None
        own = graph.apply(computation.dag[node].op, *operands)
        split = graph.apply(Shard(0), reshape(own, own.type.count))
        return reshape(graph.apply(Shard(None), split), own.shape)

    return rewrite_nodes(computation, rule).finish()


def _is_reordered(node: Node) -> bool:
    """Whether it combines floats in an order that its kernel chooses."""
    is_long = node.op.is_contraction or isinstance(node.op, Sum | Prod | CumulativeSum)
    return is_long and (isinstance(node.type, TupleType) or node.type.dtype in dtypes.FLOATS)


def _may_stay_wide(node: Node) -> bool:
    """Whether it has a 16-bit result that a fused reader would see unrounded."""
    is_sum = isinstance(op := node.op, SegmentSum) or (isinstance(op, Scatter) and op.reduction)
    return bool(is_sum or is_arithmetic(op)) and node.type.dtype in dtypes.HALVES
