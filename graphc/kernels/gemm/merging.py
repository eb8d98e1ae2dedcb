"""Merging products that share their first operand, such as those for queries, keys and values.

Their weights are joined by the param transform, and so at no cost to a call.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from graphc.card import Card
from graphc.ir.dag import Computation, Dag
from graphc.ir.op import Kind
from graphc.ir.types import TensorType
from graphc.kernels.gemm.lowering import launch_cycles
from graphc.ops.collective import materialize
from graphc.ops.core import Builder, Value
from graphc.ops.linalg import MatMul
from graphc.ops.movement import Broadcast, Reshape, reshape
from graphc.ops.passing import Cast
from graphc.ops.slicing import concat, narrow
from graphc.passes.lift import frozen_nodes
from graphc.passes.rewrite import rewrite_nodes
from graphc.passes.simplify import SimplifyingBuilder

_ALIGNMENT = 8  # columns, at which each product's slice can be loaded in vectors


class _Layer(NamedTuple):
    """A product by frozen weights. Its `steps` are reshapes, casts, and at most one `bias`."""

    product: int
    steps: tuple[int, ...]
    bias: int | None

    @property
    def last(self) -> int:
        return (self.product, *self.steps)[-1]


def merge_products(computation: Computation, precision: str, card: Card) -> Computation:
    dag, frozen = computation.dag, frozen_nodes(computation)
    users: dict[int, list[int]] = defaultdict(list, {node: [-1] for node in computation.results})
    for node in computation.live_nodes():
        for operand in dag.operands(node):
            users[operand].append(node)
    alike = defaultdict(list)
    for node in (x for x in computation.live_nodes() if type(dag[x].op) is MatMul):
        (a, b), shape = dag.operands(node), dag[node].type.extents
        if a not in frozen and frozen.get(b) and len(shape) == 2 and shape[1] % _ALIGNMENT == 0:
            layer = _layer(dag, node, users, frozen)
            # A map that follows would have been its epilogue, which is worth more than merging.
            if all(x >= 0 and dag[x].op.kind is not Kind.MAP for x in users[layer.last]):
                steps = tuple(
                    dag[x].op.text for x in layer.steps if not isinstance(dag[x].op, Reshape)
                )
                alike[_behind_reshapes(dag, a), shape[0], dag[node].op, steps].append(layer)
    groups = [
        each for each in alike.values() if len(each) > 1 and _pays(dag, each, precision, card)
    ]
    if not groups:
        return computation
    group_of = {layer.last: (group, n) for group in groups for n, layer in enumerate(group)}
    parts = [x for group in groups for y in group for x in (dag.operands(y.product)[1], y.bias)]
    copies: dict[int, Value] = {}

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Value:
        if node in group_of:
            group, number = group_of[node]
            ends = [0, *itertools.accumulate(dag[x.product].type.extents[1] for x in group)]
            whole = _merged(dag, group, copies[dag.operands(group[number].product)[0]], copies)
            own = narrow(whole, 1, ends[number], ends[number + 1] - ends[number])
            return copies.setdefault(node, reshape(own, dag[node].type.shape))
        return copies.setdefault(node, graph.apply(dag[node].op, *operands))

    first = [x for x in parts if x is not None]
    return rewrite_nodes(computation, rule, into=SimplifyingBuilder(), first=first).finish()


def _layer(
    dag: Dag, product: int, users: Mapping[int, Sequence[int]], frozen: Container[int]
) -> _Layer:
    layer, columns = _Layer(product, (), None), dag[product].type.shape[1]
    while len(users[layer.last]) == 1 and (node := users[layer.last][0]) >= 0:
        op, bias = dag[node].op, layer.bias
        if op.is_addition and bias is None:
            (spread,) = (x for x in dag.operands(node) if x != layer.last)
            if spread not in frozen or not isinstance(dag[spread].op, Broadcast):
                break
            (bias,) = dag.operands(spread)
            if not dag[bias].type.count == dag[bias].type.shape[-1] == columns:
                break
        elif not isinstance(op, Reshape | Cast) or dag[node].type.shape[-1] != columns:
            break
        layer = _Layer(product, (*layer.steps, node), bias)
    return layer


def _behind_reshapes(dag: Dag, node: int) -> int:
    return dag.operands(node)[0] if isinstance(dag[node].op, Reshape) else node


def _pays(dag: Dag, group: Sequence[_Layer], precision: str, card: Card) -> bool:
    product = group[0].product
    a, named = dag[dag.operands(product)[0]].type, dag[product].op.attributes["precision"]
    widths = [dag[layer.product].type.extents[1] for layer in group]
    whole, *apart = (
        launch_cycles(a, TensorType((a.shape[1], n), a.dtype), named or precision, card)
        for n in (sum(widths), *widths)
    )
    return whole < sum(apart)


def _merged(dag: Dag, group: Sequence[_Layer], a: Value, copies: Mapping[int, Value]) -> Value:
    weights = concat([copies[dag.operands(layer.product)[1]] for layer in group], 1)
    result = a.graph.apply(dag[group[0].product].op, a, materialize(weights))
    for op in (dag[node].op for node in group[0].steps):
        if op.is_addition:
            biases = [reshape(copies[x.bias], -1) for x in group if x.bias is not None]
            result = result + materialize(concat(biases))
        elif isinstance(op, Cast):
            result = a.graph.apply(op, result)
    return result
