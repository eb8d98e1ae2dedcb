"""Describing contexts to the scheduler."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

from graphc.card import HOST_SPEED, Card, Speed
from graphc.errors import Error
from graphc.runtime.autotune_cache import AutotuneCache
from graphc.runtime.context import Context
from graphc.schedule.cost import Target


def targets_of(contexts: Sequence[Context], reserved: int = 0) -> list[Target]:
    """Return the targets for plans that leave `reserved` multiprocessors to another library."""

    @functools.cache
    def described(whole: Card, runs_cuda: bool) -> tuple[Card, Speed, dict[str, str] | None]:
        card = replace(whole, multiprocessors=whole.multiprocessors - reserved)
        if not runs_cuda:
            return card, HOST_SPEED, None
        return card, Speed.of_gpu(card), AutotuneCache(card).snapshot()

    targets = []
    for context in contexts:
        if not isinstance(limit := context.memory_limit, int | Real | None):
            raise Error(f"the memory_limit of {context} must be a number of bytes, not {limit!r}")
        card, speed, tuned = described(context.card, context.runs_cuda)
        targets.append(
            Target(context.name, card, speed, context.memory, context.memory_limit, tuned)
        )
    return targets
