"""The epoch loop."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphc.ir.state import Role
from graphc.model.debug import NanFound
from graphc.model.program import Program
from graphc.optim import ema_weights
from graphc.runtime.array import Array
from graphc.training import interrupts
from graphc.training.checkpointer import Checkpointer, Ranks
from graphc.training.data.dataset import Dataset, Feed
from graphc.training.display import Display
from graphc.training.epoch import collected, feeds_for, launch, plan_single_feeds, single_feeds
from graphc.training.job import Data, Job
from graphc.training.means import ratio, weighed
from graphc.training.metrics import Record
from graphc.training.monitor import Best, Monitor
from graphc.training.position import Position


@dataclass
class Trainer:
    job: Job
    step: Program
    evaluate: Program
    data: Data
    position: Position
    ranks: Ranks
    display: Display
    checkpointer: Checkpointer
    debug: bool
    _compiled: set[Hashable] = field(default_factory=set)

    def run(self, log: Callable[[Record], None] | None) -> None:
        position, checkpointer = self.position, self.checkpointer
        self.display.begin(position.steps_done, position.steps * self.job.epochs)
        while True:  # the user's own handler of a signal may let training go on
            with interrupts.deferred(checkpointer.path is not None) as signals:
                while self._has_work and not self._advance(log, signals):
                    pass
                checkpointer.save(position)
                if signals:
                    self.display.say(f"interrupted; {checkpointer}")
                if checkpointer.is_stopping:  # the first rank to end takes the others with it
                    self.ranks.meet("has saved after a signal", 0)
            if not self._has_work:
                return

    def _advance(self, log: Callable[[Record], None] | None, signals: list[int]) -> bool:
        """Train until the epoch ends or a save is due. Returns whether a signal has come."""
        position, checkpointer = self.position, self.checkpointer
        self._take_steps(signals)
        if is_finished := position.step == position.steps:
            self._finish_epoch(log)
        if checkpointer.is_due(True, signals) or not is_finished:
            checkpointer.save(position)
        return checkpointer.is_stopping

    @property
    def _has_work(self) -> bool:
        return self.position.epoch < self.job.epochs and not self.has_stopped_early

    @property
    def has_stopped_early(self) -> bool:
        monitor, epoch = self.job.monitor, self.position.epoch
        return bool(
            monitor and epoch < self.job.epochs and monitor.stops(epoch, self.position.best)
        )

    def holdout(self, is_judged: bool = False) -> dict[str, float]:
        """Evaluate the reported values, with the weights' averages if the optimizer keeps them."""
        if (held := self.data.held) is None:
            return {}
        has_ema = self.job.optimizer.ema_decay is not None
        with ema_weights(self.job.graph) if has_ema else nullcontext():
            means = self._means_over(held)
            if is_judged and self.job.monitor:
                self._judge(self.job.monitor, means)
        return means

    def _judge(self, monitor: Monitor, means: Mapping[str, float]) -> None:
        position = self.position
        value = self.ranks.on_first("judges the epoch", lambda: means[monitor.name])
        if monitor.improves(value, position.best):
            position.best = Best(monitor.name, monitor.mode, position.epoch, value)
            self.checkpointer.save_best(position)

    def _means_over(self, held: Dataset) -> dict[str, float]:
        store = self.job.graph.store
        # Evaluating must not change the random numbers that training goes on with.
        streams = {x: store.read(x).numpy() for x in store.variables if Role.of(x) is Role.RANDOM}
        feeds = single_feeds(self.evaluate, held, self.job.batch, share=self._share)
        results = [(feed.rows, self._launch(self.evaluate, feed, "the report")) for feed in feeds]
        means = {}
        for name, value in self.job.report.items():
            batches = [weighed(value, rows, outputs[name].numpy()) for rows, outputs in results]
            values, weights = np.concatenate(batches, axis=1).tolist()
            means[name] = ratio(map(operator.mul, values, weights), weights)
        for name, state in streams.items():
            store.write(name, state)
        return means

    @property
    def _share(self) -> tuple[int, int]:
        return self.ranks.rank, self.ranks.size

    def _take_steps(self, signals: list[int]) -> None:
        """Train to the end of the epoch, or until a signal comes or a checkpoint is due."""
        job, position = self.job, self.position
        order = self.data.training.permutation(position.seed, f"epoch {position.epoch}")
        shuffled = self.data.training.part(order)

        def calls() -> Iterator[tuple[int, Array]]:
            if self.debug:  # a call for each step, so that a NaN's step is known
                feeds = single_feeds(self.step, shuffled, job.batch, position.step)
            else:
                with self._preparing("plan", "planning the training step"):
                    feeds = feeds_for(self.step, shuffled, job.batch, position.step, self._share)
                    if self.data.held is not None:
                        plan_single_feeds(self.evaluate, self.data.held, job.batch)
            for number, feed in enumerate(feeds, position.step + 1):
                try:
                    yield feed.rows, self._launch(self.step, feed, "the training step")
                except NanFound as found:
                    problem = f"step {number} of epoch {position.epoch + 1} has a NaN"
                    raise self.checkpointer.stopped(problem, f"Its cause:\n{found}") from None
                if self.checkpointer.is_due(False, signals):
                    return

        for rows, outputs in collected(calls()):
            losses, weights = weighed(job.loss, rows, outputs)
            if not (is_finite := np.isfinite(losses)).all():
                step = position.step + int(is_finite.argmin())
                members = shuffled.members[step * job.batch :][: job.batch]
                problem = f"the loss is {losses[~is_finite][0]} in step {step + 1}"
                cause = self._cause_in_data(members)
                raise self.checkpointer.stopped(f"{problem} of epoch {position.epoch + 1}", cause)
            position.advance(losses, weights)
            self._show(position.epoch + 1, {"loss": position.mean_loss})

    def _finish_epoch(self, log: Callable[[Record], None] | None) -> None:
        position = self.position
        curve = position.finish_epoch()
        holdout = self.holdout(is_judged=True) if log or self.job.monitor else {}
        loss = {"loss": position.losses[-1]}
        if log:
            done = {"epoch": position.epoch, "step": position.steps_done}
            log(done | loss | {"holdout": holdout, "time": round(time.time(), 3), "curve": curve})
        self._show(position.epoch, loss | {f"holdout {name}": x for name, x in holdout.items()})

    def _show(self, epoch: int, values: Mapping[str, float]) -> None:
        title, position = f"epoch {epoch}/{self.job.epochs}", self.position
        remark = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        self.display.advance(title, position.steps_done, remark, is_milestone=position.step == 0)

    def _launch(self, program: Program, feed: Feed, what: str) -> Any:
        with self._preparing(program, f"compiling {what}"):
            return launch(program, feed)

    def _preparing(self, key: Hashable, activity: str) -> Any:
        """Return a context that shows `activity`, but only the first time that `key` is met."""
        is_new = key not in self._compiled
        self._compiled.add(key)
        return self.display.busy_with(activity) if is_new else nullcontext()

    def _cause_in_data(self, rows: np.ndarray) -> str | None:
        for loaded in (self.data.loaded[name] for name in self.data.training.columns):
            if (place := loaded.first_not_finite(rows)) is not None:
                return f"That step reads {place}"
        return None
