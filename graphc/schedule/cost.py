"""The scheduler's cost model. Its constants are fixed, so no plan depends on a measurement.

`python -m benchmarks.cost_model` sets them beside measured kernels.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from graphc.card import Card, Speed
from graphc.fusion.fusion import Fusion
from graphc.kernels.registry import family_of

_BUS_BANDWIDTH = 20e9  # between two cards, or a card and the host


@dataclass(frozen=True)
class Target:
    """What the scheduler knows of a context."""

    name: str
    card: Card
    speed: Speed
    memory: str  # contexts with equal names here copy to each other without crossing a bus
    memory_limit: int | None
    tuned: Mapping[str, str] | None = None  # each fusion's config that autotuning chose

    @staticmethod
    def of_card(name: str, card: Card) -> Target:
        """Return a target for a GPU that need not be here, with no limit to its memory."""
        return Target(name, card, Speed.of_gpu(card), name, None)


def fusion_seconds(fusion: Fusion, speed: Speed) -> float:
    """Predict a fusion's time, without its launch."""
    return family_of(fusion.leader).seconds(fusion, speed)


def transfer_seconds(nbytes: int, source: Target, destination: Target) -> float:
    bandwidth = (
        source.speed.bandwidth / 2 if source.memory == destination.memory else _BUS_BANDWIDTH
    )
    return source.speed.handoff + destination.speed.handoff + nbytes / bandwidth
