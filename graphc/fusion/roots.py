"""The first half of fusion: which nodes are computed once, and which wherever they are read."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphc.ir.dag import Computation, Dag
from graphc.ir.op import Kind
from graphc.ir.reduce_shape import ReduceShape
from graphc.ir.types import TensorType
from graphc.ops.creation import State

_REPEATABLE_COST = 8  # instructions that are cheaper to repeat than to store and load
_LARGEST_EXPRESSION = 80  # nodes
# Storing a large array costs so many instructions for each element, and so does each load of it.
_LARGE, _COST_OF_A_TRIP = 1 << 20, 22
_MOST_DESTINATIONS = 4
_MOST_REREAD = 1.5 + 1 / 64  # times a node's own bytes, with room for a bias or a scale


@dataclass(frozen=True)
class _Expression:
    """What it takes to compute one element of a node from the nearest roots."""

    terms: Mapping[int, tuple[int, int]]  # costs and sizes, by node: what maps share counts once
    sources: frozenset[int]
    has_moves: bool = False  # of elements, whose indices a reshape then has to divide

    @property
    def cost(self) -> int:
        return sum(cost for cost, _ in self.terms.values())

    @property
    def size(self) -> int:
        return sum(size for _, size in self.terms.values())

    @staticmethod
    def of(dag: Dag, node: int, inner: Sequence[_Expression]) -> _Expression:
        op, sources = dag[node].op, frozenset[int]().union(*(each.sources for each in inner))
        has_moves = any(each.has_moves for each in inner)
        if op.is_elementwise or (op.keeps_bytes and not has_moves):
            terms = {key: term for each in inner for key, term in each.terms.items()}
            size = int(op.is_elementwise)  # such a reshape leaves the offset as it is
            return _Expression({**terms, node: (op.cost, size)}, sources, has_moves)
        cost, size = sum(each.cost for each in inner), sum(each.size for each in inner)
        own = op.cost + cost, op.expression_size(*_types(dag, node)) + size
        of_scalars = inner and all(type_.count == 1 for type_ in _types(dag, node))
        return _Expression({node: own}, sources, has_moves or not (op.is_broadcast or of_scalars))


def choose_roots(computation: Computation) -> list[int]:
    """List the nodes that are computed exactly once, in topological order.

    Results, reductions and anchors are roots. Another node becomes one only if its expression
    has grown too large, or if it would otherwise be repeated at a loss.
    """
    dag, live = computation.dag, computation.live_nodes()
    results, reads = set(computation.results), _reads_per_element(dag, live)
    destinations = _destinations(dag, live, results)
    crossing = _read_on_other_contexts(dag, live)
    take_buffers = (node for node in live if dag[node].op.takes_buffers)
    whole = {x for node in take_buffers for x in dag.operands(node)}
    written = {x for node in live if dag[node].op.writes_in_place for x in dag.operands(node)[1:]}
    regenerated = _regenerated(dag, live)
    expressions: dict[int, _Expression] = {}
    roots, inlined = [], set[int]()
    for node in live:
        op = dag[node].op
        if op.is_inlined or (
            op.kind is not Kind.ANCHOR and inlined.intersection(dag.operands(node))
        ):
            inlined.add(node)
        expression = _Expression.of(dag, node, [expressions[x] for x in set(dag.operands(node))])
        repeats = reads[node], len(destinations[node])
        is_map = op.kind is Kind.MAP and (node not in regenerated or reads[node] == math.inf)
        is_root = node not in inlined and (
            node in results
            or node in crossing
            or op.is_stored
            or (node in whole and op.kind is not Kind.STORED)
            or (node in written and _reads_updated_state(computation, expression))
            or op.kind in (Kind.REDUCTION, Kind.ANCHOR)
            or (expression.size > _LARGEST_EXPRESSION and not op.keeps_bytes)
            or (is_map and not _can_repeat(computation, node, expression, *repeats))
        )
        if is_root and dag[node].type.count:
            roots.append(node)
        is_stored = is_root or op.kind is Kind.STORED
        expressions[node] = (
            _Expression({node: (0, 1)}, frozenset([node])) if is_stored else expression
        )
    return roots


def _can_repeat(
    computation: Computation, node: int, expression: _Expression, reads: float, destinations: int
) -> bool:
    if reads <= 1 + 1e-9:
        return True
    dag, type_ = computation.dag, computation.dag[node].type
    is_large = type_.count >= _LARGE
    # The update would have to wait for the last repetition, which only a small one can afford.
    if _reads_updated_state(computation, expression, least=type_.count * is_large):
        return False
    source_bytes = sum(dag[source].type.nbytes for source in expression.sources)
    reads_no_more = type_.count == 1 or source_bytes <= _MOST_REREAD * type_.nbytes
    is_cheap = expression.cost <= _REPEATABLE_COST or (
        is_large
        and destinations <= _MOST_DESTINATIONS
        and expression.cost * (destinations - 1) <= _COST_OF_A_TRIP * (1 + destinations)
    )
    return reads < math.inf and is_cheap and reads_no_more


def _destinations(dag: Dag, live: list[int], results: set[int]) -> dict[int, set[int]]:
    """Find the nearest sure roots that each node goes into: too many if it is reread."""
    many = set(range(-_MOST_DESTINATIONS - 1, 0))
    found: dict[int, set[int]] = {node: {node} if node in results else set() for node in live}
    reread, alike = set[int](), dict[ReduceShape, int]()
    for user in reversed(live):
        op, count = dag[user].op, dag[user].type.count
        is_sure = user in results or op.kind in (Kind.REDUCTION, Kind.ANCHOR)
        own = {user} if is_sure or (user in reread and op.kind is Kind.MAP) else found[user]
        if op.kind is Kind.REDUCTION:  # those of one shape that share an operand share a kernel
            own = {alike.setdefault(op.reduce_shape(*_types(dag, user)), user)}
        for slot, operand in enumerate(dag.operands(user)):
            if op.rereads(slot) or (user in reread and op.kind is Kind.VIEW):
                reread.add(operand)
            is_spread = op.kind is not Kind.ANCHOR and count > dag[operand].type.count
            if len(found[operand]) <= _MOST_DESTINATIONS:
                found[operand] |= many if is_spread else own
    return found


def _regenerated(dag: Dag, live: list[int]) -> set[int]:
    """Find the operands that their readers compute, and the maps of that size behind them."""
    found: set[int] = set()
    for node in reversed(live):
        op, type_, operands = dag[node].op, dag[node].type, dag.operands(node)
        found.update(op.regenerated(operands))
        if node in found and op.kind in (Kind.MAP, Kind.VIEW):
            found.update(x for x in operands if dag[x].type.count >= type_.count)
    return found


def _reads_updated_state(computation: Computation, expression: _Expression, least: int = 0) -> bool:
    dag = computation.dag
    ops = (dag[node].op for node in expression.sources if dag[node].type.count >= least)
    return any(isinstance(op, State) and op.key in computation.updates for op in ops)


def _reads_per_element(dag: Dag, live: list[int]) -> dict[int, float]:
    """Count how often each element of a node is read, on average, looking through views."""
    reads = dict.fromkeys(live, 0.0)
    for user in reversed(live):
        op = dag[user].op
        is_free = op.is_free(*_types(dag, user))
        for operand, slot in {
            x: n for n, x in reversed(list(enumerate(dag.operands(user))))
        }.items():
            if op.rereads(slot):
                share = math.inf  # once for every tile, in the loop that matters most
            elif op.reads_once or op.kind in (Kind.REDUCTION, Kind.ANCHOR):
                share = 1.0
            else:
                share = dag[user].type.count / max(dag[operand].type.count, 1)
            reads[operand] += (
                share * (max(reads[user], op.kind is Kind.MAP) if is_free else 1) if share else 0
            )
    return reads


def _read_on_other_contexts(dag: Dag, live: list[int]) -> set[int]:
    """Find the pinned maps that would run elsewhere if they were repeated in their readers."""
    readers: dict[int, set[str | int | None]] = {node: set() for node in live}
    for user in reversed(live):
        pins = readers[user] if dag[user].op.kind is Kind.VIEW else {dag[user].site.context}
        for operand in dag.operands(user):
            readers[operand] |= pins
    maps = (node for node in live if dag[node].op.kind is Kind.MAP)
    return {n for n in maps if (pin := dag[n].site.context) is not None and readers[n] - {pin}}


def _types(dag: Dag, node: int) -> list[TensorType]:
    return [dag[operand].type for operand in dag.operands(node)]
