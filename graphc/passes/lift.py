"""Lifting work that depends on params alone into a transform, which runs only when they change."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence

import networkx as nx

from graphc.ir.dag import Computation, Dag
from graphc.ir.op import Kind
from graphc.ir.state import Role
from graphc.ir.types import TupleType
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Constant, State, Transformed
from graphc.ops.custom import CustomOp
from graphc.passes.rewrite import rewrite, rewrite_nodes

_MOST_GROWTH = 4  # of a lifted value over its sources, as from int8 to float32


def frozen_nodes(computation: Computation) -> dict[int, frozenset[int]]:
    """Find the nodes that no input and no updated state reaches, each with the params that do."""
    dag, found = computation.dag, dict[int, frozenset[int]]()
    for node in computation.live_nodes():
        op, operands = dag[node].op, dag.operands(node)
        if isinstance(op, State):
            if Role.of(op.key) is Role.PARAM and op.key not in computation.updates:
                found[node] = frozenset([node])
        elif op.is_recomputed or (op.kind is Kind.STORED and not isinstance(op, Constant)):
            continue
        elif all(x in found for x in operands) and not isinstance(op, CustomOp):
            found[node] = frozenset().union(*(found[x] for x in operands))
    return found


def lift_params(
    computation: Computation, choose_roots: Callable[[Computation], Sequence[int]]
) -> tuple[Computation, Computation, list[str]] | None:
    """Return what remains of a call, the transform, and the keys of the transform's outputs.

    It lifts the roots, which would be stored anyway, and whatever is smaller than its params.
    """
    dag, frozen = computation.dag, frozen_nodes(computation)
    read = {
        x for node in computation.live_nodes() if node not in frozen for x in dag.operands(node)
    }
    lifted, roots = [], functools.cache(lambda: set(choose_roots(computation)))
    for node in (x for x in reversed(frozen) if x in read and frozen[x] and dag.operands(x)):
        op, type_ = dag[node].op, dag[node].type
        sources = sum(dag[x].type.nbytes for x in frozen[node])
        is_stored = type_.nbytes <= _MOST_GROWTH * sources and node in roots()
        is_smaller = op.kind is Kind.MAP and type_.nbytes < sources
        if (is_stored or is_smaller) and not isinstance(type_, TupleType):
            lifted.append(node)
        elif not isinstance(dag[dag.operands(node)[0]].type, TupleType):
            read.update(dag.operands(node))
    if not lifted:
        return None
    # A kernel with several results writes them all, so none of them may stay behind.
    tuples = {node for node in dag.needed_by(lifted) if isinstance(dag[node].type, TupleType)}
    kept = {*lifted, *(node for node in frozen if tuples.intersection(dag.operands(node)))}
    keys = _keys(dag, sorted(kept.intersection(dag.back_to(kept, computation.results))))

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Value | None:
        if node not in keys:
            return None
        type_, params = dag[node].type, (dag[x].op.attributes["key"] for x in sorted(frozen[node]))
        return graph.apply(Transformed(keys[node], type_.shape, type_.dtype, tuple(params)))

    transform = rewrite(Computation(dag, tuple(keys))).finish()
    return rewrite_nodes(computation, rule).finish(), transform, list(keys.values())


def _keys(dag: Dag, outputs: Sequence[int]) -> dict[int, str]:
    """Name each output by all that decides its bits, so that other plans can share it.

    That includes the outputs with which it shares work, since those bear on how it is fused.
    """

    def digest(*parts: str) -> str:
        return hashlib.blake2b(
            "\n".join(parts).encode(errors="replace"), digest_size=12
        ).hexdigest()

    digests: dict[int, str] = {}
    work: nx.Graph[int] = nx.Graph()
    work.add_nodes_from(outputs)
    for node in dag.needed_by(outputs):
        operands = dag.operands(node)
        digests[node] = digest(dag[node].op.text, *(digests[x] for x in operands))
        work.add_edges_from((x, node) for x in operands if dag.operands(x))
    keys: dict[int, str] = {}
    for component in nx.connected_components(work):
        own = component.intersection(outputs)
        together = digest(*sorted(digests[x] for x in own))
        keys |= {x: digest(together, digests[x]) for x in own}
    return {node: keys[node] for node in outputs}
