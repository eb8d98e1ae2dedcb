"""Choosing how each scan runs: by rows, as one persistent kernel, or as a replayed CUDA graph.

The choice rests on one step alone, so a loop's bits do not depend on its length.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from graphc.card import Card, Speed
from graphc.fusion.fuser import FusedGraph, fuse
from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.kernels.family import LoweringOptions
from graphc.kernels.registry import family_of, lower, register
from graphc.loops.checkpoint import recompute_states
from graphc.loops.conditional import apply_conditional
from graphc.loops.family import LoopFamily
from graphc.loops.independent import ByRows, by_rows
from graphc.loops.op import POSITIONS, apply_loop
from graphc.loops.outline import Outlined, outline
from graphc.loops.persistent import PersistentConfig
from graphc.loops.replay import Replayed
from graphc.loops.rewrites import rewrite_scans
from graphc.loops.rotate import rotate
from graphc.loops.staging import persistent_configs
from graphc.loops.watchdog import apply_kernel
from graphc.ops.branching import LoopCondition, exits_early
from graphc.ops.convolution import Convolution
from graphc.ops.core import Value
from graphc.ops.linalg import MatMul
from graphc.ops.reduce import CumulativeSum, Prod, Sum
from graphc.ops.scan import Scan, ScanParts
from graphc.ops.slicing import flip
from graphc.passes.rewrite import rewrite
from graphc.schedule.cost import Target

_MOST_STAGED_FUSIONS = 48  # beyond this, one kernel would take long to compile
_LONGEST_STAGED_SECONDS = 200e-6  # of a step, beside which launches are not worth saving
_SUMMING = MatMul | Convolution | Sum | Prod | CumulativeSum

register(LoopFamily())


class _Persistent(NamedTuple):
    """The fastest persistent kernel, if there can be one, and why it or a replayed graph wins."""

    staged: Outlined
    config: PersistentConfig | None
    reason: str

    @property
    def step_seconds(self) -> float:
        return self.config.step_seconds if self.config else math.inf


def lower_scans(computation: Computation, target: Target, options: LoweringOptions) -> Computation:
    """Replace each scan with a `Loop` that holds its body and the strategy that runs it."""
    target = replace(target, card=options.card, speed=Speed.of_gpu(options.card))
    controlled = _controlled_loops(computation)

    def rule(loop: ScanParts, used: Collection[int]) -> Mapping[int, Value]:
        numbers = [n for n in range(len(loop.inits + loop.ys)) if n in used or n >= len(loop.inits)]
        if exits_early(loop):
            results = apply_conditional(loop, used, target, options, "the device decides its end")
        else:
            results = _lower_scan(loop, used, target, options, loop.loop in controlled)
        return dict(zip(numbers, results, strict=True))

    return recompute_states(rewrite_scans(computation, rule))


def _controlled_loops(computation: Computation) -> set[str]:
    """Find the while loops that exit early, and the loops within those."""
    if not computation.has(LoopCondition):
        return set()
    values, found = rewrite(computation).graph.values, set[str]()
    for value in reversed(values):
        if isinstance(op := value.op, Scan) and (
            value.loops & found or exits_early(ScanParts.of(value.graph, op, value.operands))
        ):
            found.add(op.loop)
    return found


def _lower_scan(
    loop: ScanParts,
    used: Collection[int],
    target: Target,
    options: LoweringOptions,
    is_controlled: bool,
) -> list[Value]:
    """Return the `used` carries and the ys, as the fastest strategy computes them.

    If the device controls a loop around it, it can be neither replayed nor launched cooperatively.
    """
    card, whole = target.card, outline(loop, used)
    launched, fused = _lowered(whole, options)
    replayed = Replayed.of(launched.body, fused, target)

    def persistent(loop: ScanParts, used: Collection[int]) -> _Persistent:
        return _best_persistent(outline(loop, used), replayed, options, is_controlled)

    def apply_persistent(loop: ScanParts, plan: _Persistent) -> list[Value]:
        def handing_on() -> PersistentConfig:
            every_carry = persistent(loop, range(len(loop.inits))).config
            assert every_carry is not None
            return replace(every_carry, reason=plan.reason)

        assert plan.config is not None
        return apply_kernel(plan.staged, replace(plan.config, reason=plan.reason), handing_on, card)

    plain = _best_persistent(whole, replayed, options, is_controlled)
    best = min(plain.step_seconds, replayed.step_seconds)
    found = () if _needs_ordered_sums(whole, options) else by_rows(loop, used, target.speed)
    rows = min(found, key=lambda each: each.config.step_seconds, default=None)
    if rows and rows.config.step_seconds < best:
        return _apply_rows(rows, best, card)
    if plain.config and (rotated := rotate(loop)):
        turned = persistent(rotated.loop, rotated.needed(used))
        is_shorter = turned.config and len(turned.config.stages) < len(plain.config.stages)
        if is_shorter and turned.step_seconds <= best:
            return rotated.results(used, apply_persistent(rotated.loop, turned))
    if plain.step_seconds < replayed.step_seconds:
        return apply_persistent(loop, plain)
    if is_controlled:
        return apply_conditional(loop, used, target, options, plain.reason)
    body = replace(launched.body, keys=(*launched.body.keys, POSITIONS))
    positions = loop.graph.arange(loop.length, dtype=dtypes.INT32)
    operands = *launched.in_memory(), flip(positions) if loop.reverse else positions
    return apply_loop(loop.graph, replace(replayed, body=body, reason=plain.reason), operands)


def _apply_rows(rows: ByRows, rival_seconds: float, card: Card) -> list[Value]:
    times = _microseconds(rows.config.step_seconds), _microseconds(rival_seconds)
    reason = "no row needs another, and a step takes {} against {}".format(*times)
    config = replace(rows.config, reason=reason)
    handing_on = replace(config.body, returned=tuple(config.body.carries))
    results = apply_kernel(rows.outlined, config, lambda: replace(config, body=handing_on), card)
    carries = len(config.body.returned)
    return results[:carries] + rows.stacked_ys(results[carries:])


def _lowered(loop: Outlined, options: LoweringOptions) -> tuple[Outlined, FusedGraph]:
    loop = loop.lowered(lower(loop.body.computation, options))
    return loop, fuse(loop.body.computation, family_of, may_alternate=True)


def _best_persistent(
    whole: Outlined, replayed: Replayed, options: LoweringOptions, is_controlled: bool
) -> _Persistent:
    fusions = [body.fusion for task in replayed.tasks for body in task.bodies]
    fusions += [task.replays for task in replayed.tasks if task.replays]
    if reason := max(filter(None, (family_of(x.leader).needs_launch for x in fusions)), default=""):
        return _Persistent(whole, None, reason)
    if _needs_ordered_sums(whole, options):
        return _Persistent(whole, None, "in one kernel, its sums would not be batch-invariant")
    if len(fusions) > _MOST_STAGED_FUSIONS:
        return _Persistent(
            whole, None, f"the body has {len(fusions)} fusions, too many for one kernel"
        )
    if replayed.step_seconds > _LONGEST_STAGED_SECONDS:
        length = _microseconds(replayed.step_seconds)
        return _Persistent(whole, None, f"a step takes {length}, and launches matter little")
    staged, fused = _lowered(whole, replace(options, is_staged=True))
    found = persistent_configs(staged.body, fused, options.card)
    strategies = (each for each in found if not (is_controlled and each.is_grid_wide))
    if (best := min(strategies, key=lambda strategy: strategy.step_seconds, default=None)) is None:
        return _Persistent(whole, None, "the body needs more shared memory than a block has")
    times = _microseconds(best.step_seconds), _microseconds(replayed.step_seconds)
    return _Persistent(
        staged, best, "a step takes {} in one kernel, and {} replayed".format(*times)
    )


def _needs_ordered_sums(loop: Outlined, options: LoweringOptions) -> bool:
    return options.is_batch_invariant and loop.body.computation.has(_SUMMING)


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{2 if seconds < 1e-5 else 0}f} µs"
