"""How far training has come. With the graph's state, that is all that resuming needs."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from graphc.errors import Error
from graphc.training.means import ratio
from graphc.training.monitor import Best

_POINTS = 50  # of an epoch's loss curve


@dataclass
class Position:
    seed: int
    rows: int
    batch: int
    losses: list[float] = field(default_factory=list)  # of the epochs that are done
    step: int = 0  # within the next
    totals: list[float] = field(default_factory=list)  # of its weighted losses, for each point
    weights: list[float] = field(default_factory=list)  # and of their weights
    best: Best | None = None

    @property
    def epoch(self) -> int:
        return len(self.losses)

    @property
    def steps(self) -> int:
        """The number of steps in an epoch."""
        return math.ceil(self.rows / self.batch)

    @property
    def steps_done(self) -> int:
        return self.epoch * self.steps + self.step

    @property
    def mean_loss(self) -> float:
        """The mean loss of the current epoch so far."""
        return ratio(self.totals, self.weights)

    def advance(self, losses: np.ndarray, weights: np.ndarray) -> None:
        points = self._points(self.step + np.arange(len(losses)))

        def added(sums: list[float], terms: np.ndarray) -> list[float]:
            padded = np.pad(sums, (0, points[-1] + 1 - len(sums)))
            # One step after another, so that no bit depends on how they were divided among calls.
            np.add.at(padded, points, terms)
            return padded.tolist()

        self.totals, self.weights = (
            added(self.totals, weights * losses),
            added(self.weights, weights),
        )
        self.step += len(losses)

    def finish_epoch(self) -> list[float]:
        """Close the epoch, and return its loss curve: the means of nearly equal runs of steps."""
        curve = [ratio([x], [weight]) for x, weight in zip(self.totals, self.weights, strict=True)]
        self.losses.append(self.mean_loss)
        self.step, self.totals, self.weights = 0, [], []
        return curve

    def notes(self) -> dict[str, str]:
        rest = {key: value for key, value in vars(self).items() if key != "losses"}
        return {"losses": " ".join(map(repr, self.losses)), "position": json.dumps(rest)}

    def resume(self, notes: Mapping[str, str]) -> list[str]:
        """Resume from a checkpoint's notes. Return changed settings, which restart the epoch."""
        settings = {"seed": self.seed, "rows": self.rows, "batch": self.batch}
        try:
            self.losses = list(map(float, notes.get("losses", "").split()))
            saved = settings | json.loads(notes.get("position", "{}"))
            changes = [f"{key} was {saved[key]}" for key in settings if saved[key] != settings[key]]
            if not changes:
                self.step = int(saved.get("step", 0))
                self.totals = list(map(float, saved.get("totals", [])))
            if not 0 <= self.step < self.steps:
                raise ValueError
            rows = np.bincount(self._points(np.arange(self.step * self.batch) // self.batch))
            self.weights = list(map(float, saved.get("weights", rows))) if self.step else []
            if not len(self.totals) == len(self.weights) == len(rows):
                raise ValueError
            if saved.get("best") is not None:
                monitor, mode, epoch, value = saved["best"]
                self.best = Best(monitor, mode, int(epoch), float(value))
        except (ValueError, TypeError, OverflowError):
            raise Error("the checkpoint's notes on how far training came are damaged") from None
        return changes

    def __str__(self) -> str:
        return f"step {self.step} of epoch {self.epoch + 1}" if self.step else f"epoch {self.epoch}"

    def _points(self, steps: np.ndarray) -> np.ndarray:
        return steps * min(_POINTS, self.steps) // self.steps
