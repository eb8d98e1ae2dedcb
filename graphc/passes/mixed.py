"""Mixed precision: products of float32 operands are computed in bfloat16.

Params, statistics and losses stay float32. What is computed from products alone, and is rounded
for another product anyway, is rounded for all its readers, so that it is stored only once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphc.ir import dtypes
from graphc.ir.dag import Computation, Dag
from graphc.ir.op import Kind
from graphc.ir.types import TupleType
from graphc.ops.core import Builder, Value
from graphc.ops.passing import Cast, Where
from graphc.ops.quantization import Dequantize
from graphc.passes.positions import products_of_positions
from graphc.passes.rewrite import rewrite_nodes
from graphc.passes.simplify import SimplifyingBuilder

MIXED = "bfloat16"


def mix_precision(computation: Computation, default: str) -> Computation:
    dag, live = computation.dag, computation.live_nodes()
    narrowed = {node for node in live if _is_mixed(dag, node, default)}
    if narrowed:
        narrowed -= products_of_positions(dag, live)
    if not narrowed:
        return computation
    tuples = {node for node in narrowed if isinstance(dag[node].type, TupleType)}
    products = narrowed - tuples | {x for x in live if not tuples.isdisjoint(dag.operands(x))}
    rounded = _to_round(dag, live, narrowed, products)

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Value | None:
        if not (node in narrowed or node in rounded or node in products):
            return None
        op = dag[node].op
        if node in narrowed:
            operands = [_narrowed(x) if op.rereads(slot) else x for slot, x in enumerate(operands)]
        value = graph.apply(op, *operands)
        value = value.astype(dtypes.BFLOAT16) if node in rounded else value
        return value.astype(dtypes.FLOAT32) if node in rounded or node in products else value

    return rewrite_nodes(computation, rule, into=SimplifyingBuilder()).finish()


def _is_mixed(dag: Dag, node: int, default: str) -> bool:
    op = dag[node].op
    is_wide = op.is_contraction and dag[dag.operands(node)[0]].type.dtype == dtypes.FLOAT32
    return is_wide and (op.attributes.get("precision") or default) == MIXED


def _to_round(dag: Dag, live: Sequence[int], narrowed: set[int], products: set[int]) -> set[int]:
    """Find the nodes to round for all their readers, given the contractions and their results."""
    coarse = set(products)  # no more precise than a product's result
    free = set[int]()  # constants and broadcasts, and maps of those
    biased = set()
    for node in live:
        op, operands = dag[node].op, dag.operands(node)
        if op.is_broadcast:
            free.add(node)
        elif operands and (op.is_elementwise or op.kind is Kind.VIEW):
            full = [x for x in operands if x not in free]
            if coarse.issuperset(full):
                (coarse if full else free).add(node)
            if op.is_addition and len(full) == 1 and _behind_views(dag, full[0]) in products:
                biased.add(node)
    operands = [
        _behind_views(dag, x)
        for node in narrowed
        for slot, x in enumerate(dag.operands(node))
        if dag[node].op.rereads(slot)
    ]
    rounded = biased.union(coarse.intersection(operands)) - products
    rounded |= {node for node in coarse if _is_gradient_of(dag, node, rounded, products)}
    return {node for node in rounded if dag[node].type.dtype == dtypes.FLOAT32}


def _is_gradient_of(dag: Dag, node: int, rounded: set[int], products: set[int]) -> bool:
    """Whether it is a sum of gradients that the VJP of a rounded ReLU has masked."""
    if not isinstance(dag[node].op, Where):
        return False
    mask, gradient, _ = dag.operands(node)
    is_relus = any(dag[x].op.name == "relu" and x in rounded for x in dag.operands(mask))
    return is_relus and _behind_views(dag, gradient) not in products


def _is_passed_through(dag: Dag, node: int) -> bool:
    op = dag[node].op
    if op.is_hint:
        return op.keeps_bytes
    return op.kind is Kind.VIEW and len(dag.operands(node)) == 1


def _behind_views(dag: Dag, node: int) -> int:
    while _is_passed_through(dag, node):
        (node,) = dag.operands(node)
    return node


def _narrowed(x: Value) -> Value:
    """Round x to bfloat16 before any view, so that x and its transpose share one array."""
    views = []
    while _is_passed_through(x.graph.dag, x.node):
        views.append(x.op)
        (x,) = x.operands
    if isinstance(x.op, Dequantize):  # so that a GEMM still finds the weights packed
        x = x.graph.apply(replace(x.op, dtype=dtypes.BFLOAT16), *x.operands)
    is_widened = isinstance(x.op, Cast) and x.operands[0].dtype == dtypes.BFLOAT16
    x = x.operands[0] if is_widened else x.astype(dtypes.BFLOAT16)
    for view in reversed(views):
        x = x.graph.apply(view, x)
    return x
