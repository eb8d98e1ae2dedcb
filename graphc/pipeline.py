"""The passes, in order."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.card import Card
from graphc.ir.dag import Computation
from graphc.kernels.attention.lowering import lower_attention
from graphc.kernels.conv.channels_last import lower_convolutions
from graphc.kernels.gemm.gates import cut_sliced_products
from graphc.kernels.gemm.lowering import choose_engines, choose_staged_engines
from graphc.kernels.gemm.padding import pad_odd_rows
from graphc.kernels.gemm.rewrites import absorb_transposes, expand_thin_products
from graphc.kernels.reduce.split import split_long_sums
from graphc.kernels.scatter.lowering import lower_scatters
from graphc.loops.hoist import hoist, hoist_indices
from graphc.loops.rewrites import has_scans, prune_scans, repeat
from graphc.passes.effects import attach_averages, attach_streams
from graphc.passes.guard import FLAG_OUTPUTS, guard_updates
from graphc.passes.mixed import mix_precision
from graphc.passes.shard import Sharded, shard
from graphc.passes.simplify import simplify
from graphc.passes.specialize import Setting, drop_hints, specialize
from graphc.passes.storage import choose_storage


@dataclass(frozen=True)
class Optimized:
    computation: Computation
    faults: dict[int, str]
    sharded: Sharded | None


def optimize(computation: Computation, setting: Setting, contexts: int) -> Optimized:
    """The passes that know nothing of the hardware."""
    computation = specialize(computation, setting)
    computation = attach_averages(simplify(computation))
    if has_scans(computation):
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
    if has_scans(computation):
        computation = simplify(prune_scans(computation))
    return Optimized(computation, faults, sharded)


def shape_for_launches(computation: Computation, card: Card, precision: str) -> Computation:
    """For kernels that each have a launch and the whole card. It comes after `schedule.loops`."""
    computation = expand_thin_products(_lower(computation, card, card.has_wgmma))
    computation = split_long_sums(pad_odd_rows(computation), card)
    return choose_engines(computation, card, precision)


def shape_for_stages(computation: Computation, card: Card, precision: str) -> Computation:
    """For a loop's body, as the stages of one persistent kernel."""
    computation = simplify(cut_sliced_products(_lower(computation, card, has_wgmma=False)))
    return simplify(choose_staged_engines(computation, card, precision))


def _lower(computation: Computation, card: Card, has_wgmma: bool) -> Computation:
    computation = lower_convolutions(lower_scatters(computation))
    return absorb_transposes(lower_attention(computation, card, has_wgmma))
