"""Mixed precision: products of float32 operands are computed in bfloat16.

Params, statistics and losses stay float32. What is computed from products alone, and is rounded
for another product anyway, is rounded for all its readers, so that it is stored only once.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import dtypes
from graphc.ir.dag import Computation, Dag
from graphc.ir.op import Kind
from graphc.ops.attention import Attention
from graphc.ops.builder import Builder
from graphc.ops.collective import Shard
from graphc.ops.convolution import Convolution
from graphc.ops.creation import Full, Like
from graphc.ops.formula import Map
from graphc.ops.linalg import MatMul
from graphc.ops.movement import Broadcast
from graphc.ops.passing import Cast
from graphc.ops.value import Value
from graphc.passes.positions import products_of_positions
from graphc.passes.rewrite import rewrite_nodes
from graphc.passes.simplify import SimplifyingBuilder

MIXED = "bfloat16"


def mix_precision(computation: Computation, default: str) -> Computation:
    dag, live = computation.dag, computation.live_nodes()
    products = {node for node in live if _is_mixed(dag, node, default)}
    if products:
        products -= products_of_positions(dag, live)
    if not products:
        return computation
    rounded = _to_round(dag, live, products)

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Value | None:
        op = dag[node].op
        if node in products:
            narrow = (_narrowed(x) if op.rereads(slot) else x for slot, x in enumerate(operands))
            return graph.apply(op, *narrow).astype(dtypes.FLOAT32)
        if node in rounded:
            return graph.apply(op, *operands).astype(dtypes.BFLOAT16).astype(dtypes.FLOAT32)
        return None

    return rewrite_nodes(computation, rule, into=SimplifyingBuilder()).finish()


def _is_mixed(dag: Dag, node: int, default: str) -> bool:
    op = dag[node].op
    if not isinstance(op, MatMul | Convolution | Attention):
        return False
    is_wide = dag[dag.operands(node)[0]].type.dtype == dtypes.FLOAT32
    return is_wide and (op.attributes.get("precision") or default) == MIXED


def _to_round(dag: Dag, live: Sequence[int], products: set[int]) -> set[int]:
    coarse = set(products)  # no more precise than a product's result
    free = set[int]()  # constants and broadcasts, and maps of those
    biased = set()
    for node in live:
        op, operands = dag[node].op, dag.operands(node)
        if isinstance(op, Broadcast | Full | Like):
            free.add(node)
        elif operands and (isinstance(op, Map) or op.kind is Kind.VIEW):
            full = [x for x in operands if x not in free]
            if coarse.issuperset(full):
                (coarse if full else free).add(node)
            if op.name == "add" and len(full) == 1 and _behind_views(dag, full[0]) in products:
                biased.add(node)
    operands = [
        _behind_views(dag, x)
        for node in products
        for slot, x in enumerate(dag.operands(node))
        if dag[node].op.rereads(slot)
    ]
    rounded = biased.union(coarse.intersection(operands)) - products
    return {node for node in rounded if dag[node].type.dtype == dtypes.FLOAT32}


def _is_passed_through(dag: Dag, node: int) -> bool:
    op = dag[node].op
    is_view = op.kind is Kind.VIEW and len(dag.operands(node)) == 1 and not isinstance(op, Like)
    return is_view or isinstance(op, Shard)


def _behind_views(dag: Dag, node: int) -> int:
    while _is_passed_through(dag, node):
        (node,) = dag.operands(node)
    return node


def _narrowed(x: Value) -> Value:
    """Rounded before any view, so that x and its transpose share one array."""
    views = []
    while _is_passed_through(x.graph.dag, x.node):
        views.append(x.op)
        (x,) = x.operands
    is_widened = isinstance(x.op, Cast) and x.operands[0].dtype == dtypes.BFLOAT16
    x = x.operands[0] if is_widened else x.astype(dtypes.BFLOAT16)
    for view in reversed(views):
        x = x.graph.apply(view, x)
    return x
