"""The compiler's steps, in order."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graphc.card import Card
from graphc.fusion.fuser import fuse
from graphc.ir.dag import Computation
from graphc.kernels.family import LoweringOptions
from graphc.kernels.registry import family_of, lower
from graphc.loops.hoist import hoist, hoist_indices
from graphc.loops.lowering import lower_scans
from graphc.loops.rewrites import prune_scans, repeat
from graphc.ops.scan import Scan
from graphc.passes.effects import attach_averages, attach_streams
from graphc.passes.guard import FLAG_OUTPUTS, guard_updates
from graphc.passes.mixed import mix_precision
from graphc.passes.results import separate_results
from graphc.passes.shard import Optimized, shard
from graphc.passes.simplify import simplify
from graphc.passes.specialize import Setting, drop_hints, specialize
from graphc.passes.storage import choose_storage
from graphc.schedule.cost import Target
from graphc.schedule.plan import Plan
from graphc.schedule.planner import schedule


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would take a third of the time and find few cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def make_plan(computation: Computation, setting: Setting, targets: Sequence[Target]) -> Plan:
    optimized = optimize(computation, setting, len(targets))
    computation = optimized.computation
    if computation.has(Scan):
        computation = lower_scans(computation, targets, setting.precision)
    card = Card.common([target.card for target in targets])
    computation = separate_results(lower(computation, LoweringOptions(card, setting.precision)))
    computation.verify()
    return schedule(optimized, fuse(computation, family_of), targets)


def optimize(computation: Computation, setting: Setting, contexts: int) -> Optimized:
    """Run the passes that know nothing of the hardware."""
    computation = specialize(computation, setting)
    computation = attach_averages(simplify(computation))
    if computation.has(Scan):
        computation = hoist(computation, setting.splits_batch)
    computation = mix_precision(computation, setting.precision)
    computation = attach_streams(computation)
    computation, faults = guard_updates(computation)
    flags, sharded = FLAG_OUTPUTS if faults else 0, None
    if setting.repetition:
        computation = hoist_indices(repeat(computation, setting.repetition, flags))
    if setting.is_sharded:
        storage = choose_storage(computation, contexts, setting.given, setting.axes)
        sharded = shard(computation, contexts, storage, flags, setting.delivered)
        computation = sharded.computation
    computation = drop_hints(computation)
    if computation.has(Scan):
        computation = simplify(prune_scans(computation))
    return Optimized(computation, faults, sharded)
