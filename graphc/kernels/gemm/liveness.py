"""What a GEMM of a padded plan skips: tiles of dead rows, and steps along k that are all zeros."""

from __future__ import annotations

from collections.abc import Mapping

from graphc.dynamic.limits import (
    UNLIMITED,
    Limits,
    along_axis,
    moved,
    on_offsets,
    same_axes,
    tightest,
    union,
)
from graphc.dynamic.liveness import Liveness, live_operands, nonzero
from graphc.fusion.fusion import Fusion
from graphc.kernels.gemm.ops import Engine, Gemm, HighPart, LowPart
from graphc.kernels.gemm.tiles import BLOCK_K_BYTES


def live_rows_and_steps(fusion: Fusion, facts: Liveness) -> dict[str, Limits]:
    (node,), op = fusion.anchors, fusion.leader
    assert isinstance(op, Gemm)
    if op.engine is Engine.TALL:
        return {}
    return {"row": live_rows(fusion, facts), "k": _live_steps(op, facts, node)}


def live_rows(fusion: Fusion, facts: Liveness) -> Limits:
    return along_axis(facts.of_writes(fusion.writes), facts.extents(fusion.anchors[0]), -2)


def _live_steps(op: Gemm, facts: Liveness, node: int) -> Limits:
    """Return the limits on k that the kernel keeps to: one within a period, and one on all of k."""
    if op.engine.takes_views:
        return UNLIMITED
    operands = facts.dag.operands(node)
    k, unit = (
        facts.extents(operands[0])[-1],
        BLOCK_K_BYTES // facts.dag[operands[0]].type.dtype.itemsize,
    )
    each = (
        along_axis(facts.nonzero[x], facts.extents(x), -1 - n % 2) for n, x in enumerate(operands)
    )
    limits = tightest(union(each))
    inner = [limit for limit in limits if limit.period < k and limit.period % unit == 0]
    outer = [limit for limit in limits if limit.period == k]
    return frozenset(limit.in_tiles(unit) for limit in inner[:1] + outer[:1])


@live_operands.register
def _factors(op: Gemm, facts: Liveness, node: int) -> Mapping[int, Limits]:
    result, steps, found = facts.extents(node), _live_steps(op, facts, node), {}
    for slot, x in enumerate(facts.dag.operands(node)):
        extents = facts.extents(x)
        across, k = (-1, -2) if slot % 2 else (-2, -1)
        axes = same_axes((*range(len(extents) - 2), across))
        found[slot] = moved(facts.live[node], result, extents, axes) | on_offsets(steps, extents, k)
    return found


@nonzero.register
def _tf32_part(op: HighPart | LowPart, facts: Liveness, node: int) -> Limits:
    return facts.nonzero[facts.dag.operands(node)[0]]
