"""Timing, checking, and the record of one comparison."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import graphc
from benchmarks.turns import take_turn
from graphc.trees import leaves

GPU = "cuda:0"
_ROUNDS = 5
_WARM_UP_SECONDS = 0.02  # at least, for an idle card's clocks to rise


@dataclass(frozen=True)
class Comparison:
    """Seconds for one step: ours, and each configuration of the peers."""

    case: str
    ours: float
    peers: dict[str, float]
    peak_bytes: int | None = None
    peer_peak_bytes: int | None = None
    first_calls: tuple[float, float] | None = None  # with empty caches: ours, and the peer's

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.fastest_peer] / self.ours


def seconds(
    call: Callable[[], Any], wait: Callable[[Any], Any], calls: int = 20, steps: int = 1
) -> float:
    """The median wall time of one step, where a call makes `steps` of them."""

    def one_round() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return time.perf_counter() - start

    wait(call())
    take_turn()
    warm_up = 0.0
    while warm_up < _WARM_UP_SECONDS:
        warm_up += one_round()
    return statistics.median(one_round() for _ in range(_ROUNDS)) / calls / steps


def our_seconds(call: Callable[[], Any], calls: int = 20, steps: int = 1) -> float:
    return seconds(call, lambda results: [x.sync() for x in leaves(results)], calls, steps)


def on_gpu(data: Mapping[str, np.ndarray]) -> dict[str, graphc.Array]:
    return {name: graphc.array(x, on=GPU) for name, x in data.items()}


def check(case: str, actual: Any, expected: Any, tolerance: float) -> None:
    """A time counts only if the result is right."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise AssertionError(f"{case}: the relative error is {error:.1e}, above {tolerance:.0e}")
