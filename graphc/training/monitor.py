"""Watching one value on the holdout, to keep the best weights and to stop early."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphc.errors import Error, unknown
from graphc.ir.types import as_count
from graphc.optim.settings import checked_number

MODES = ("min", "max")


class Best(NamedTuple):
    """The best epoch so far, and what it was judged by."""

    monitor: str
    mode: str
    epoch: int
    value: float


@dataclass(frozen=True)
class Monitor:
    name: str  # of a reported value
    mode: str
    patience: int | None
    min_delta: float

    @staticmethod
    def of(name: str, is_the_loss: bool, options: Mapping[str, Any]) -> Monitor:
        if "mode" not in options and not is_the_loss:
            raise Error(f"say whether the best {name!r} is the least, with `mode` min, or max")
        if (mode := options.get("mode", "min")) not in MODES:
            raise unknown("mode", mode, MODES)
        patience = as_count(options["patience"], "patience") if "patience" in options else None
        return Monitor(
            name, mode, patience, checked_number("min_delta", options.get("min_delta", 0))
        )

    def judges_like(self, best: Best) -> bool:
        return (self.name, self.mode) == (best.monitor, best.mode)

    def improves(self, value: float, best: Best | None) -> bool:
        if best is None:
            return not math.isnan(value)
        return (best.value - value if self.mode == "min" else value - best.value) > self.min_delta

    def stops(self, epoch: int, best: Best | None) -> bool:
        """Whether `patience` epochs have passed since the best."""
        return best is not None and epoch - best.epoch >= (self.patience or math.inf)
