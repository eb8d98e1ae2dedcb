"""What attention in a padded plan skips: dead sequences, and tiles of dead queries or keys.

A warp's rows vote on how they are rounded, so every row of a tile that is computed is live.
"""

from __future__ import annotations

from collections.abc import Mapping

from graphc.dynamic.limits import (
    UNLIMITED,
    Limit,
    Limits,
    along_axis,
    on_offsets,
    tightest,
    union,
)
from graphc.dynamic.liveness import Liveness, live_operands
from graphc.fusion.fusion import Fusion
from graphc.ir.dag import Dag
from graphc.ir.dims import Size
from graphc.kernels.attention.ops import FlashAttention
from graphc.ops.attention import (
    DELTA,
    DKV,
    FORWARD,
    GRAD,
    KEY,
    LENGTHS,
    LSE,
    QUERY,
    RESIDUAL,
    VALUE,
)
from graphc.ops.dynamic import Mask, RunTimeSize
from graphc.ops.passing import Cast


def live_tiles(fusion: Fusion, facts: Liveness) -> dict[str, Limits]:
    op = fusion.leader
    assert isinstance(op, FlashAttention)
    return _limits(op, facts, fusion.group.leader)


def _limits(op: FlashAttention, facts: Liveness, node: int) -> dict[str, Limits]:
    """Limit the batch, the rows that blocks own, and the queries that stream past owned keys."""
    batches, rows = [], []
    for result in facts.elements.get(node, ()):
        time = 1 if op.time_major[facts.dag[result].op.attributes["number"]] else 2
        batches.append(_prefixes(facts.live[result], facts.extents(result), 0))
        rows.append(_prefixes(facts.live[result], facts.extents(result), time))
    queries = UNLIMITED
    if op.results == DKV:
        zeroed = (facts.dag.operands(node)[slot] for slot in (GRAD, DELTA))
        queries = union(_prefixes(facts.nonzero[x], facts.extents(x), 2) for x in zeroed)
    return {
        "batch": _first(union(batches or [UNLIMITED]), 1),
        "owned": _first(union(rows or [UNLIMITED]), op.tile.block_m),
        "streamed": _first(queries, op.tile.block_n),
    }


@live_operands.register
def _arrays(op: FlashAttention, facts: Liveness, node: int) -> Mapping[int, Limits]:
    limits, operands = _limits(op, facts, node), facts.dag.operands(node)
    owns_keys, keys = op.results == DKV, facts.extents(operands[KEY])[2]
    seen = frozenset(Limit(size, keys) for size in _upper_bounds(facts.dag, operands[LENGTHS]))
    of_queries = [QUERY] if op.results == FORWARD else [QUERY, GRAD, LSE, DELTA, RESIDUAL]
    times = dict.fromkeys(of_queries, limits["streamed" if owns_keys else "owned"])
    times |= dict.fromkeys(
        (KEY, VALUE), _first(seen, op.tile.block_m if owns_keys else op.tile.block_n)
    )
    return {
        slot: on_offsets(limits["batch"], facts.extents(operands[slot]), 0)
        | on_offsets(time, facts.extents(operands[slot]), 2)
        for slot, time in times.items()
    }


def _prefixes(limits: Limits, extents: tuple[int, ...], axis: int) -> Limits:
    return frozenset(x for x in along_axis(limits, extents, axis) if x.period == extents[axis])


def _first(limits: Limits, unit: int) -> Limits:
    return frozenset(limit.in_tiles(unit) for limit in tightest(limits)[:1])


def _upper_bounds(dag: Dag, node: int) -> set[Size]:
    """Return the run-time sizes that no element of the lengths exceeds."""
    op, operands = dag[node].op, dag.operands(node)
    if isinstance(op, RunTimeSize):
        return {op.size}
    if isinstance(op, Mask) and dag[operands[2]].op.uniform_value == 0:
        return _upper_bounds(dag, operands[1])
    if op.is_broadcast or op.keeps_bytes or isinstance(op, Cast) or op.name == "minimum":
        return set[Size]().union(*(_upper_bounds(dag, x) for x in operands))
    return set()
