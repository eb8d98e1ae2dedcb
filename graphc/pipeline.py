"""The compiler's steps, in order."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from graphc.artifact import Use
from graphc.card import Card
from graphc.dynamic.limits import true_elements
from graphc.dynamic.pad import pad
from graphc.fusion.branches import skip_branches
from graphc.fusion.fuser import fuse
from graphc.fusion.roots import choose_roots
from graphc.ir.dag import Computation
from graphc.kernels.family import LoweringOptions
from graphc.kernels.registry import family_of, lower
from graphc.kernels.skipping import skip_dead_tiles
from graphc.loops.hoist import hoist, hoist_indices
from graphc.loops.lowering import lower_scans
from graphc.loops.rewrites import prune_scans, repeat
from graphc.ops.scan import Scan
from graphc.passes.effects import attach_averages, attach_streams
from graphc.passes.guard import FLAG_OUTPUTS, guard_updates
from graphc.passes.lift import lift_params
from graphc.passes.mixed import mix_precision
from graphc.passes.results import separate_results
from graphc.passes.rounding import round_intermediates
from graphc.passes.simplify import simplify
from graphc.passes.specialize import Setting, drop_hints, specialize
from graphc.schedule.cost import Target, bandwidth
from graphc.schedule.plan import Plan
from graphc.schedule.planner import DoesNotFit, schedule
from graphc.schedule.spmd_plan import SpmdPlan
from graphc.schedule.tasks import is_one_launch
from graphc.spmd.partition import Optimized, shard
from graphc.spmd.storage import choose_storage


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
    """Return the plan for all the targets; or if the setting names a rank, that rank's part."""
    options = LoweringOptions(
        Card.common(list({target.card for target in targets})),
        setting.precision,
        is_batch_invariant=setting.is_batch_invariant,
        is_padded=bool(setting.bounds),
        is_for_cpu=all(target.speed.card is None for target in targets),
    )
    optimized = optimize(computation, setting, len(targets), setting.rank or 0)
    if optimized.sharded is None:
        return _planned(optimized, setting, options, targets)

    def of_rank(rank: int, first_number: int, own: Optimized | None = None) -> Plan:
        own = own or optimize(computation, setting, len(targets), rank)
        link = min(bandwidth(each, targets[rank]) for n, each in enumerate(targets) if n != rank)
        return _planned(own, setting, options, [replace(targets[rank], link=link)], first_number)

    plan = of_rank(setting.rank or 0, 0, optimized)
    if setting.rank is not None:
        return plan
    return SpmdPlan(plan, targets, optimized.sharded.splits, _without_collection()(of_rank))


def _planned(
    optimized: Optimized,
    setting: Setting,
    options: LoweringOptions,
    targets: Sequence[Target],
    first_number: int = 0,
) -> Plan:
    computation = optimized.computation
    if computation.has(Scan):
        computation = lower_scans(computation, targets[0], options)
    if len(targets) == 1 and not (setting.is_sharded or setting.runs_once):
        # Transformed params stay in memory between calls, so they must leave room for others.
        with suppress(DoesNotFit):
            plan = _with_transform(optimized, computation, options, targets[0])
            if not plan.transform or plan.peak_bytes <= (targets[0].memory_limit or math.inf) / 2:
                return plan
    return _scheduled(optimized, lower(computation, options), targets, first_number)


def _with_transform(
    optimized: Optimized, computation: Computation, options: LoweringOptions, target: Target
) -> Plan:
    computation = lower(computation, replace(options, lifts_params=True))
    if (parts := lift_params(computation, choose_roots)) is None:
        return _scheduled(optimized, computation, [target])
    rest, transform, keys = parts
    plan = _scheduled(optimized, rest, [target])
    once = _scheduled(Optimized(transform, {}, None), transform, [target], len(plan.codes))
    regions = {
        region.key: n for n, region in enumerate(plan.regions) if region.use is Use.TRANSFORMED
    }
    return replace(plan, transform=once, transformed=tuple(regions[key] for key in keys))


def _scheduled(
    optimized: Optimized, lowered: Computation, targets: Sequence[Target], first_number: int = 0
) -> Plan:
    computation = separate_results(lowered)
    computation.verify()
    fused = skip_branches(fuse(computation, family_of), is_one_launch)
    if optimized.output_shapes is not None:
        fused = skip_dead_tiles(fused, list(map(true_elements, optimized.output_shapes)), family_of)
    return schedule(optimized, fused, targets, first_number)


def optimize(computation: Computation, setting: Setting, contexts: int, rank: int = 0) -> Optimized:
    """Run the passes that know nothing of the hardware. A sharded result is that of `rank`."""
    computation, shapes = specialize(computation, setting), None
    if setting.bounds:
        is_whole = not (setting.is_sharded or setting.repetition)
        shapes = [computation.dag[node].type.shape for node in computation.outputs if is_whole]
        computation = pad(computation)
    computation = attach_streams(attach_averages(simplify(computation)))
    if computation.has(Scan):
        computation = hoist(computation, setting.splits_batch)
    computation = mix_precision(computation, setting.precision)
    computation, faults = guard_updates(computation)
    flags, sharded = FLAG_OUTPUTS if faults else 0, None
    if setting.repetition:
        computation = hoist_indices(repeat(computation, setting.repetition, flags))
    if setting.is_sharded:
        storage = choose_storage(
            computation, contexts, setting.given, setting.axes, setting.fully_sharded
        )
        sharded = shard(computation, contexts, rank, storage, setting.delivered)
        computation = sharded.computation
    computation = drop_hints(computation)
    if computation.has(Scan):
        computation = simplify(prune_scans(computation))
    if setting.is_batch_invariant:
        computation = round_intermediates(computation)
    return Optimized(computation, faults, sharded, shapes)
