"""Keeping grid-wide kernels apart, since each waits for multiprocessors that it must have whole."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from graphc.runtime.cuda import driver


class GridGate:
    """Orders one card's grids. A share is a number and a count; two of one count are disjoint."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[str, tuple[tuple[int, int], Any]] = {}

    def take_turn(
        self, context: str, share: tuple[int, int], stream: Any, launch: Callable[[], None]
    ) -> None:
        """Call `launch`, so that its work follows the grids of contexts that overlap this one."""
        with self._lock:
            for name, (other, event) in self._latest.items():
                if name != context and (other == share or other[1] != share[1]):
                    stream.wait_for_event(event)
            if context not in self._latest:
                self._latest[context] = share, driver.new_event()
            try:
                launch()
            finally:  # an interrupt may fall after the launch
                self._latest[context][1].record(stream)
