"""The scheduler's cost model. Its constants are fixed, so no plan depends on a measurement.

`python -m benchmarks.cost_model` sets them beside measured kernels.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from graphc.card import Card, Speed
from graphc.fusion.branches import is_unlikely
from graphc.fusion.fusion import Fusion
from graphc.kernels.registry import family_of
from graphc.routes import Route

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
    link: float = _BUS_BANDWIDTH  # bytes a second in each direction, to and from other memories

    @staticmethod
    def of_card(name: str, card: Card) -> Target:
        """Return a target for a GPU that need not be here, with no limit to its memory."""
        return Target(name, card, Speed.of_gpu(card), name, None)


def fusion_seconds(fusion: Fusion, speed: Speed) -> float:
    """Predict a fusion's time, without its launch."""
    return 0 if is_unlikely(fusion) else family_of(fusion.leader).seconds(fusion, speed)


def transfer_seconds(nbytes: int, source: Target, destination: Target) -> float:
    return (
        source.speed.handoff + destination.speed.handoff + nbytes / bandwidth(source, destination)
    )


def bandwidth(source: Target, destination: Target) -> float:
    is_within = source.memory == destination.memory
    return source.speed.bandwidth / 2 if is_within else min(source.link, destination.link)


def exchange_seconds(routes: Iterable[Route], target: Target) -> float:
    """Predict a collective's time on the first rank, whose shards are mostly the largest."""
    return 2 * target.speed.handoff + max(traffic(routes, 0)) / target.link


def traffic(routes: Iterable[Route], rank: int) -> tuple[int, int]:
    """Return the bytes that a rank sends to others, and that it receives from them."""
    pairs = [route.traffic(rank) for route in routes]
    return sum(sent for sent, _ in pairs), sum(received for _, received in pairs)
