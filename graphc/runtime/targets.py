"""Describing a context to the scheduler."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real

from graphc.card import HOST_SPEED, Speed
from graphc.errors import Error
from graphc.runtime.autotune_cache import AutotuneCache
from graphc.runtime.context import Context
from graphc.schedule.cost import Target


def target_of(context: Context, reserved: int = 0) -> Target:
    """Return the target for plans that leave `reserved` multiprocessors to another library."""
    if not isinstance(limit := context.memory_limit, Real | None):
        raise Error(f"the memory_limit of {context} must be a number of bytes, not {limit!r}")
    card = replace(context.card, multiprocessors=context.card.multiprocessors - reserved)
    speed = Speed.of_gpu(card) if context.runs_cuda else HOST_SPEED
    tuned = AutotuneCache(card).snapshot() if context.runs_cuda else None
    return Target(context.name, card, speed, context.memory, context.memory_limit, tuned)
