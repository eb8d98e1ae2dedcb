"""Finding a program's plans: the setting that each is made for, and a cache of the latest."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from graphc.ir.dag import Computation
from graphc.ir.site import user_line, warn
from graphc.model.signature import Signature
from graphc.ops.collective import Shard
from graphc.ops.core import Builder
from graphc.passes.specialize import BATCH, Setting
from graphc.pipeline import make_plan
from graphc.schedule.cost import Target
from graphc.schedule.plan import Plan

PLANS_KEPT = 32
_T = TypeVar("_T")


class LruCache(OrderedDict[Hashable, _T]):
    """Keeps the entries that were used last."""

    def __init__(self, capacity: int | None = None) -> None:
        super().__init__()
        self._capacity = capacity

    def lookup(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key in self:
            self.move_to_end(key)
        else:
            self[key] = make()
            if len(self) > (self._capacity or PLANS_KEPT):
                self.popitem(last=False)
        return self[key]


class PlanCache(LruCache[Plan]):
    """One program's plans, in memory."""

    def plan(self, computation: Computation, setting: Setting, targets: Sequence[Target]) -> Plan:
        hardware = (
            (x.name, x.speed, x.card, x.memory_limit, x.link, *(x.tuned or {}).items())
            for x in targets
        )
        key = *hardware, key_of(setting)
        return self.lookup(key, lambda: make_plan(computation, setting, targets))


def key_of(setting: Setting) -> Hashable:
    """Return what tells one program's settings apart."""
    sizes = *setting.sizes.values(), *setting.bounds.values()
    return *sizes, *setting.given.items(), setting.repetition


def for_several_contexts(
    setting: Setting, graph: Builder, signature: Signature, pins: Mapping[str, int]
) -> Setting:
    """Return a setting that shards the program if anything asks for it, and else places it."""
    live = signature.computation.live_nodes()
    has_hints = any(isinstance(graph.dag[node].op, Shard) for node in live)
    if setting.splits_batch and not has_hints and BATCH not in signature.size_names:
        warn(f"{user_line()}: no size is named {BATCH!r}, so every context will do all the work")
    shapes = {name: value.shape for name, value in graph.inputs.items() if setting.splits_batch}
    axes = {name: shape.index(BATCH) for name, shape in shapes.items() if BATCH in shape}
    setting = replace(setting, axes={**axes, **graph.stored_axes})
    if has_hints or setting.splits_batch:
        return replace(setting, is_sharded=True)
    return replace(setting, pins=pins)
