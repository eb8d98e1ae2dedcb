"""The epoch loop, with its checkpoints."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.state import Role
from graphc.model import checkpoint
from graphc.model.program import Program
from graphc.runtime.array import Array
from graphc.runtime.ranks.group import Alone, Group
from graphc.training import interrupts
from graphc.training.data.dataset import Run
from graphc.training.display import Display
from graphc.training.epoch import collected, launch, runs_for
from graphc.training.job import Data, Job
from graphc.training.metrics import Record
from graphc.training.position import Position

Ranks = Group | Alone

SECONDS_BETWEEN_SAVES = 1.0  # at least, after an epoch
SECONDS_WITHOUT_A_SAVE = 300.0  # at most, within one


@dataclass
class Trainer:
    job: Job
    step: Program
    evaluate: Program
    data: Data
    position: Position
    ranks: Ranks
    display: Display
    out: str | os.PathLike[str] | None
    saved: int | None = None  # the steps that the checkpoint has
    _saved_at: float = field(default_factory=time.monotonic)
    _compiled: set[Hashable] = field(default_factory=set)

    def run(self, log: Callable[[Record], None] | None) -> None:
        position, epochs = self.position, self.job.epochs
        self.display.begin(position.steps_done, position.steps * epochs)
        while position.epoch < epochs:
            # Ranks get a signal at different moments, so they cannot stop together to save.
            is_alone = self.ranks.size == 1
            with interrupts.deferred(self.out is not None and is_alone) as signals:
                self._take_steps(signals)
                if position.step == position.steps:
                    self._finish_epoch(log)
                if (
                    signals
                    or position.step
                    or self.saved is None
                    or self._is_due(SECONDS_BETWEEN_SAVES)
                ):
                    self._save()
                if signals:
                    self.display.say(f"interrupted; {self._what_is_kept()}")
        self._save()

    def holdout(self) -> dict[str, float]:
        """Each reported value, averaged over the batches by their rows."""
        if (held := self.data.held) is None:
            return {}
        store = self.job.graph.store
        # Evaluating must not change the random numbers that training goes on with.
        streams = {x: store.read(x).numpy() for x in store.variables if Role.of(x) is Role.RANDOM}
        runs = held.runs(self.job.batch, share=self._share)
        results = [(run.rows, self._launch(self.evaluate, run, "the report")) for run in runs]
        means = {
            name: sum(rows * float(values[name]) for rows, values in results) / held.rows
            for name in self.job.report
        }
        for name, state in streams.items():
            store.write(name, state)
        return means

    @property
    def _share(self) -> tuple[int, int]:
        return self.ranks.rank, self.ranks.size

    def _take_steps(self, signals: Sequence[int]) -> None:
        """To the end of the epoch, or until it is time to save."""
        job, position = self.job, self.position
        order = self.data.training.permutation(position.seed, f"epoch {position.epoch}")
        shuffled = self.data.training.part(order)

        def calls() -> Iterator[tuple[int, Array]]:
            with self._preparing("plan", "planning the training step"):
                runs = runs_for(self.step, shuffled, job.batch, position.step, self._share)
            for run in runs:
                what = "the training step" if run.rows == job.batch else "the last, short step"
                yield run.rows, self._launch(self.step, run, what)
                if signals or self._is_due(SECONDS_WITHOUT_A_SAVE):
                    return

        for rows, losses in collected(calls()):
            if not (is_finite := np.isfinite(losses)).all():
                step = position.step + int(is_finite.argmin())
                members = shuffled.members[step * job.batch :][: job.batch]
                where = f"step {step + 1} of epoch {position.epoch + 1}"
                raise self._diverged(f"the loss is {losses[~is_finite][0]} in {where}", [*members])
            position.advance(rows, losses)
            title, remark = (
                f"epoch {position.epoch + 1}/{job.epochs}",
                f"loss {position.mean_loss:.4g}",
            )
            self.display.advance(title, position.steps_done, remark)

    def _finish_epoch(self, log: Callable[[Record], None] | None) -> None:
        position = self.position
        curve, holdout = position.finish_epoch(), self.holdout() if log else {}
        if log:
            record = {
                "epoch": position.epoch,
                "step": position.steps_done,
                "loss": position.losses[-1],
            }
            log(record | {"holdout": holdout, "time": round(time.time(), 3), "curve": curve})
        values = [("loss", position.losses[-1]), *((f"holdout {x}", holdout[x]) for x in holdout)]
        remark = ", ".join(f"{name} {value:.4g}" for name, value in values)
        title = f"epoch {position.epoch}/{self.job.epochs}"
        self.display.advance(title, position.steps_done, remark, is_milestone=True)

    def _launch(self, program: Program, run: Run, what: str) -> Any:
        shapes = tuple(each.shape for each in run.inputs.values())
        with self._preparing((program, shapes), f"compiling {what}"):
            return launch(program, run)

    def _preparing(self, key: Hashable, activity: str) -> Any:
        """For work that is slow the first time only."""
        is_new = key not in self._compiled
        self._compiled.add(key)
        return self.display.busy_with(activity) if is_new else nullcontext()

    def _is_due(self, seconds: float) -> bool:
        return self.out is not None and self.ranks.on_first(
            "decides whether to save", lambda: time.monotonic() - self._saved_at >= seconds
        )

    def _save(self) -> None:
        if self.out is not None and self.saved != self.position.steps_done:
            store = self.job.graph.store
            checkpoint.save(store, self.out, self.position.notes(), self._check_finite)
            self.saved, self._saved_at = self.position.steps_done, time.monotonic()

    def _check_finite(self, tensors: Mapping[str, np.ndarray]) -> None:
        """A step's loss comes before its update, and so says nothing of the state after it."""
        variables = self.job.graph.variables
        for name, tensor in tensors.items():
            is_mask = Role.of(name) is Role.PARAM and not variables[name].trainable
            if (
                tensor.dtype in dtypes.FLOATS
                and (np.isnan(tensor) if is_mask else ~np.isfinite(tensor)).any()
            ):
                raise self._diverged(
                    f"{name!r} is not finite after {self._when(self.position.steps_done)}"
                )

    def _diverged(self, what: str, members: Sequence[int] = ()) -> Error:
        cause = "A lower `lr`, `max_grad_norm` or standardized inputs may help"
        for name in self.data.training.columns:
            found = self.data.found[name]
            for row, *rest in np.argwhere(~np.isfinite(found.data[list(members)]))[:1]:
                offset = np.ravel_multi_index((members[row], *rest), found.data.shape)
                cause = f"That step reads {found.describe(int(offset))}"
        return Error(f"{what}, so training has stopped; {self._what_is_kept()}. {cause}")

    def _what_is_kept(self) -> str:
        if self.out is None or self.saved is None:
            return "nothing was saved"
        return f"{self.out} has the state after {self._when(self.saved)}"

    def _when(self, steps: int) -> str:
        epoch, step = divmod(steps, self.position.steps)
        return f"step {step} of epoch {epoch + 1}" if step else f"epoch {epoch}"
