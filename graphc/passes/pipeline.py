"""The passes, in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphc.card import Card
from graphc.ir.dag import Computation
from graphc.passes.engines import choose_engines
from graphc.passes.guard import FLAG_OUTPUTS, guard_updates
from graphc.passes.products import absorb_transposes, expand_thin_products
from graphc.passes.results import separate_results
from graphc.passes.shard import Sharded, shard
from graphc.passes.simplify import simplify
from graphc.passes.specialize import Setting, drop_hints, specialize
from graphc.passes.split import split_long_sums
from graphc.passes.storage import choose_storage
from graphc.passes.streams import attach_streams


@dataclass(frozen=True)
class Optimized:
    computation: Computation  # ready to be fused
    faults: dict[int, str]
    sharded: Sharded | None


def optimize(computation: Computation, setting: Setting, cards: Sequence[Card]) -> Optimized:
    computation = specialize(computation, setting)
    computation = simplify(computation)
    computation = attach_streams(computation)
    computation, faults = guard_updates(computation)
    sharded = None
    if setting.is_sharded:
        storage = choose_storage(computation, len(cards), setting.given, setting.axes)
        sharded = shard(computation, len(cards), storage, FLAG_OUTPUTS if faults else 0)
        computation = sharded.computation
    computation = simplify(drop_hints(computation))
    computation = absorb_transposes(computation)
    computation = expand_thin_products(computation)
    card = min(cards, key=lambda card: (card.capability, card.multiprocessors))
    computation = simplify(split_long_sums(computation, card))
    has_wgmma = all(each.capability == 90 for each in cards)  # which no other card can run
    computation = choose_engines(computation, card, has_wgmma, setting.precision)
    computation = separate_results(computation)
    computation.verify()
    return Optimized(computation, faults, sharded)
