"""Which products are skinny GEMMs, and which norms before them become their prologues."""

from __future__ import annotations

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphc.ir import dtypes
from graphc.ir.dag import Computation, Dag
from graphc.ir.op import Kind
from graphc.ir.reduce_shape import ReduceShape
from graphc.kernels.family import LoweringOptions
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.gemm.problem import GemmProblem
from graphc.kernels.gemm.skinny.ops import PackedWeights, RowStatistic, SkinnyGemm
from graphc.kernels.gemm.skinny.tiles import SkinnyTile, WeightFormat, best_choice
from graphc.kernels.layouts import Im2colLayout, StridedLayout, operand_layout
from graphc.kernels.reduce.ordered import RUN, in_order
from graphc.ops.collective import materialize
from graphc.ops.core import Builder, Value
from graphc.ops.creation import State
from graphc.ops.linalg import MatMul
from graphc.ops.movement import Broadcast, Reshape
from graphc.ops.quantization import Dequantize
from graphc.ops.reduce import Reduce
from graphc.ops.slicing import narrow, pad
from graphc.passes.rewrite import rewrite_nodes

_MOST_ROWS = 64
_LEAST_WEIGHTS = 1 << 18  # elements, below which a launch takes longer than they do to read
_TYPES = *dtypes.HALVES, dtypes.FLOAT32
_MOST_NORMALIZED_ROWS = 8  # beyond these, a kernel of their own is faster than every block's work
_MOST_STATISTICS = 2
_DEEPEST = 24  # maps between a statistic and its GEMM
_NEAREST = 8  # maps between two products and where they meet

_Users = Mapping[int, Sequence[int]]


class _Choice(NamedTuple):
    problem: GemmProblem
    tile: SkinnyTile


class _Prologue(NamedTuple):
    """Where a node stands on the way to the (m, k) operand of GEMMs, which alone use it."""

    m: int
    k: int
    statistics: int = 0  # between it and them
    depth: int = 0


def lower_skinny_products(computation: Computation, options: LoweringOptions) -> Computation:
    dag, live = computation.dag, computation.live_nodes()
    found = {x: each for x in live if (each := _weights_of(dag, x, options)) is not None}
    if not found:
        return computation
    users: dict[int, list[int]] = defaultdict(list, {node: [-1] for node in computation.results})
    for node in live:
        for operand in dag.operands(node):
            users[operand].append(node)
    choices = dict(_choices(dag, found, users, options))
    statistics, changing = _statistics(dag, live, users, choices), _changing(computation)

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Value | None:
        if node in statistics and isinstance(op := dag[node].op, Reduce):
            op = in_order(op) if options.is_batch_invariant else op
            return graph.apply(RowStatistic(op), *operands)
        if node in choices:
            a, b = operands
            return _product(a, b, choices[node], dag.operands(node)[1] not in changing)
        return None

    return rewrite_nodes(computation, rule).finish()


def _weights_of(dag: Dag, node: int, options: LoweringOptions) -> WeightFormat | None:
    """Return the layout of the node's b, if it is a product that this engine should take."""
    op, type_, card = dag[node].op, dag[node].type, options.card
    if not isinstance(op, MatMul) or len(type_.shape) != 2 or type_.dtype not in _TYPES:
        return None
    if (op.precision or options.precision) == "fma" or not card.mma_rate(dtypes.BFLOAT16):
        return None
    is_float32, (a, b) = type_.dtype == dtypes.FLOAT32, dag.operands(node)
    if is_float32 and options.is_batch_invariant:  # its 3xTF32 sums in another order than others'
        return None
    if isinstance(packed := dag[b].op, Dequantize):
        return WeightFormat(True, packed.bits, packed.group_size)
    if not _is_skinny(type_.extents[0], dag[b].type.count) or (
        is_float32 and not card.splits_float32
    ):
        return None
    of_a, of_b = _layout(dag, a, 0), _layout(dag, b, 1)
    is_plain = isinstance(of_b, StridedLayout) and not isinstance(of_a, Im2colLayout)
    return WeightFormat(of_b.is_k_major) if of_b and is_plain else None


def _is_skinny(rows: int, weights: int) -> bool:
    return rows <= _MOST_ROWS and weights >= _LEAST_WEIGHTS


def _layout(dag: Dag, node: int, slot: int) -> StridedLayout | Im2colLayout | None:
    found = operand_layout(dag, node, slot)
    return None if found is None else found[1]


def _choices(
    dag: Dag, found: Mapping[int, WeightFormat], users: _Users, options: LoweringOptions
) -> Iterator[tuple[int, _Choice]]:
    """Yield each product's tile. Two that meet in one epilogue, as in a gate, share theirs."""
    alike, sharers = defaultdict(list), Counter(dag.operands(node)[0] for node in found)
    for node, weights in found.items():
        alike[dag.operands(node)[0], dag[node].type, weights].append(node)
    for (a, _, weights), nodes in alike.items():
        whole = GemmProblem.plain(dag[a].type, dag[dag.operands(nodes[0])[1]].type)
        whole = replace(whole, engine=Engine.SKINNY, is_ordered=options.is_batch_invariant)
        reached = {node: _maps_after(dag, node, users) for node in nodes}
        for node in nodes:
            is_paired = any(reached[node] & reached[x] for x in nodes if x != node)
            may_split = sharers[a] == 1 and not whole.is_ordered  # else they fill the card together
            if best := best_choice(whole, weights, 1 + is_paired, options.card, may_split):
                yield node, _Choice(*best)


def _maps_after(dag: Dag, node: int, users: _Users) -> set[int]:
    found, last = set[int](), {node}
    for _ in range(_NEAREST):
        last = {x for each in last for x in users[each] if x >= 0 and _keeps_offsets(dag, x)}
        found |= last
    return found


def _keeps_offsets(dag: Dag, node: int) -> bool:
    op = dag[node].op
    is_map = op.is_elementwise and op.kind is Kind.MAP and not (op.is_stored or op.is_step_slice)
    return is_map or isinstance(op, Reshape)


def _statistics(
    dag: Dag, live: Sequence[int], users: _Users, choices: Mapping[int, _Choice]
) -> set[int]:
    """Find the reductions of rows that lead nowhere but to the a of skinny GEMMs."""
    passed: dict[int, _Prologue] = {}  # what each node asks of its operands
    for node in reversed(live):
        if node in choices:
            problem, tile = choices[node]
            is_few = problem.m <= _MOST_NORMALIZED_ROWS and problem.split_k == 1
            is_plain = problem.k % RUN == 0 and len(set(dag.operands(node))) == 2
            passed |= (
                {node: _Prologue(problem.m, problem.k)}
                if is_few and is_plain and tile.holds_a
                else {}
            )
        elif all(
            x in passed and (x not in choices or dag.operands(x)[0] == node) for x in users[node]
        ):
            asked = [passed[x] for x in users[node]]
            if len({each[:2] for each in asked}) == 1 and (
                own := _passed_on(dag, node, max(asked))
            ):
                passed[node] = own
    return {node for node in passed if isinstance(dag[node].op, Reduce)}


def _passed_on(dag: Dag, node: int, asked: _Prologue) -> _Prologue | None:
    """Return what a node asks of its operands, if it keeps their rows and can be inlined."""
    (m, k, statistics, depth), (op, type_, site, _) = asked, dag[node]
    if depth >= _DEEPEST or site.context is not None or not dag.operands(node):
        return None
    source = dag[dag.operands(node)[0]].type
    if isinstance(op, Reduce):
        is_of_rows = (
            op.reduce_shape(source) == ReduceShape(m, k, 1) and type_.dtype == dtypes.FLOAT32
        )
        is_wanted = is_of_rows and statistics < _MOST_STATISTICS
        return _Prologue(m, k, statistics + 1, depth + 1) if is_wanted else None
    spreads_rows = isinstance(op, Broadcast) and (source.count, type_.shape[-1:]) == (m, (k,))
    is_kept = (spreads_rows and source.shape[-1] == 1) or _keeps_offsets(dag, node)
    return asked._replace(depth=depth + 1) if is_kept else None


def _changing(computation: Computation) -> set[int]:
    """Find the nodes that are made from updated state."""
    dag, found = computation.dag, set[int]()
    for node in computation.live_nodes():
        is_updated = isinstance(op := dag[node].op, State) and op.key in computation.updates
        if is_updated or found.intersection(dag.operands(node)):
            found.add(node)
    return found


def _product(a: Value, b: Value, choice: _Choice, has_fixed_b: bool) -> Value:
    (problem, tile), graph = choice, a.graph
    if isinstance(b.op, Dequantize):
        b = graph.apply(PackedWeights(**b.op.attributes), *b.operands)
    layout = _layout(graph.dag, a.node, 0)
    if not (tile.holds_a or (isinstance(layout, StridedLayout) and layout.is_k_major)):
        padded = pad(a, [(0, 0), (0, -problem.k % RUN)])
        a = narrow(materialize(padded), 1, 0, problem.k)
    op = SkinnyGemm(
        engine=Engine.SKINNY,
        k_per_split=problem.k_per_split,
        is_ordered=problem.is_ordered,
        tile=tile,
        has_fixed_b=has_fixed_b,
    )
    result = graph.apply(op, a, b)
    if problem.split_k == 1:
        return result
    # As a map, the sum can be the start of whichever kernel comes next.
    return functools.reduce(operator.add, result).astype(problem.dtype)
