"""Choosing how each scan runs: as one persistent kernel, or as a CUDA graph that is replayed.

The choice rests on one step alone, so a loop's bits do not depend on its length.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from graphc.card import Card
from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.kernels.persistent import PersistentLayout
from graphc.ops.attention import Attention
from graphc.ops.custom import CustomKernel
from graphc.ops.loop import POSITIONS, Loop, apply_loop
from graphc.ops.recurrence import Recurrence
from graphc.ops.slicing import flip
from graphc.ops.value import Value
from graphc.passes.fuse import fuse
from graphc.passes.outline import Outlined, outline
from graphc.passes.pipeline import shape_for_launches, shape_for_stages
from graphc.passes.scans import rewrite_scans
from graphc.schedule.cost import Speed, Target
from graphc.schedule.persist import persistent_ways
from graphc.schedule.replay import Replayed
from graphc.schedule.watchdog import in_stretches, is_too_long

_MOST_STAGED_PARTS = 48  # beyond this, one kernel would take long to compile
_LONGEST_STAGED_SECONDS = 200e-6  # of a step, beside which launches are not worth saving


def lower_scans(computation: Computation, targets: Sequence[Target], precision: str) -> Computation:
    card = Card.common([target.card for target in targets])
    target = replace(targets[0], card=card, speed=Speed.of_gpu(card))

    def rule(loop: Recurrence, used: Collection[int]) -> Mapping[int, Value]:
        whole = outline(loop, used)
        launched = whole.shaped(
            functools.partial(shape_for_launches, card=card, precision=precision)
        )
        replayed = Replayed.of(launched.body, fuse(launched.body.computation, True), target)
        staged, best, reason = _best_persistent(whole, replayed, card, precision)
        numbers = [n for n in range(len(loop.inits + loop.ys)) if n in used or n >= len(loop.inits)]
        if best is None or best.step_seconds >= replayed.step_seconds:
            body = replace(launched.body, keys=(*launched.body.keys, POSITIONS))
            positions = loop.graph.arange(loop.length, dtype=dtypes.INT32)
            operands = *launched.in_memory(), flip(positions) if loop.reverse else positions
            results = apply_loop(loop.graph, replace(replayed, body=body, reason=reason), operands)
        elif card.has_watchdog and is_too_long(best):
            handing_on = outline(loop, range(len(loop.inits)))
            _, earlier, _ = _best_persistent(handing_on, replayed, card, precision)
            assert earlier is not None
            ways = replace(earlier, reason=reason), replace(best, reason=reason)
            results = in_stretches(staged, *ways)
        else:
            results = apply_loop(loop.graph, replace(best, reason=reason), staged.in_memory())
        return dict(zip(numbers, results, strict=True))

    return rewrite_scans(computation, rule)


def _best_persistent(
    whole: Outlined, replayed: Replayed, card: Card, precision: str
) -> tuple[Outlined, PersistentLayout | None, str]:
    """With the reason for the choice between it and `replayed`."""
    parts = [body.part for task in replayed.tasks for body in task.bodies]
    parts += [task.replays for task in replayed.tasks if task.replays]
    if any(isinstance(part.anchor, Loop) for part in parts):
        return whole, None, "the body has a loop of its own"
    if any(isinstance(part.anchor, Attention | CustomKernel) for part in parts):
        return whole, None, "one of its kernels needs a launch of its own"
    if len(parts) > _MOST_STAGED_PARTS:
        return whole, None, f"the body has {len(parts)} parts, too many for one kernel"
    if replayed.step_seconds > _LONGEST_STAGED_SECONDS:
        length = _microseconds(replayed.step_seconds)
        return whole, None, f"a step takes {length}, and launches matter little"
    staged = whole.shaped(functools.partial(shape_for_stages, card=card, precision=precision))
    ways = persistent_ways(staged.body, fuse(staged.body.computation, True), card)
    if (best := min(ways, key=lambda way: way.step_seconds, default=None)) is None:
        return whole, None, "the body needs more shared memory than a block has"
    times = _microseconds(best.step_seconds), _microseconds(replayed.step_seconds)
    return staged, best, "a step takes {} in one kernel, and {} replayed".format(*times)


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{2 if seconds < 1e-5 else 0}f} µs"
