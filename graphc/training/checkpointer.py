"""Keeping a run's checkpoint up to date, and only ever with a good state."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Mapping

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.state import Role
from graphc.model import checkpoint
from graphc.ops.core import Value
from graphc.ops.tracking import Track
from graphc.optim.slots import name_of
from graphc.runtime.ranks.group import Alone, ProcessGroup
from graphc.training.job import Job
from graphc.training.position import Position

Ranks = ProcessGroup | Alone
_Path = str | os.PathLike[str]

SECONDS_BETWEEN_SAVES = 1.0  # at least, after an epoch
SECONDS_WITHOUT_A_SAVE = 300.0  # at most, within one
_ADVICE = "A lower `lr`, `max_grad_norm` or standardized inputs may help; --debug finds the cause"


class Checkpointer:
    """Saves and restores a run's checkpoint, and saves its best weights, if each has a path."""

    def __init__(self, job: Job, path: _Path | None, best: _Path | None, ranks: Ranks) -> None:
        self.path, self.best, self._graph, self._ranks = path, best, job.graph, ranks
        self._params = job.save_params
        self._kept: str | None = None  # the position that the file has
        self._saved_at = time.monotonic()
        self.is_stopping = False  # the ranks have agreed on a signal

    def check_complete(self, loss: Value, updates: Iterable[Value]) -> None:
        """Refuse a checkpoint that would lack a param which training changes."""
        graph, saved = self._graph, checkpoint.saved_types(self._graph.store, self._params)
        needed = (graph.values[node] for node in graph.dag.needed_by([loss.node]))
        averages = [each.operands[1] for each in needed if isinstance(each.op, Track)]
        lost = [name for name in map(name_of, [*updates, *averages]) if name not in saved]
        if lost and (self.path is not None or self.best is not None):
            raise Error(
                f"training changes {lost[0]!r}, which would not be saved: make it persistent and"
                " one of any `save_params`, or freeze it in the optimizer's `param_groups`"
            )

    def restore(self) -> Mapping[str, str] | None:
        """Restore the checkpoint, if any, and return its notes.

        Only rank 0 need see the file, unless it is sharded.
        """
        if (path := self.path) is None:
            return None
        store = self._graph.store

        def restore() -> tuple[dict[str, str], dict[str, str]]:
            self._graph.restore(path, params=self._params)
            return checkpoint.read_notes(path), store.notes

        def look() -> bool | None:
            return checkpoint.is_sharded(path) if os.path.exists(path) else None

        if (sharded := self._ranks.on_first("looks for the checkpoint", look)) is None:
            return None
        if sharded:
            return restore()[0]
        notes, store.notes = self._ranks.on_first("restores the checkpoint", restore)
        return notes

    def note_kept(self, position: Position) -> None:
        self._kept, self._saved_at = str(position), time.monotonic()

    def is_due(self, after_an_epoch: bool, signals: list[int]) -> bool:
        """Whether it is time to save, or any rank has had a signal. Then all take it as theirs."""
        if self.path is None:
            return False
        seconds = time.monotonic() - self._saved_at
        is_due = seconds >= (SECONDS_BETWEEN_SAVES if after_an_epoch else SECONDS_WITHOUT_A_SAVE)
        is_due |= after_an_epoch and self._kept is None
        dues, numbers = self._ranks.meet("decides whether to save", is_due, sum(signals[:1]))
        self.is_stopping = any(numbers)
        signals += [max(numbers)] * (self.is_stopping and not signals)
        return bool(dues[0]) or self.is_stopping

    def save(self, position: Position) -> None:
        if self.path is not None and self._kept != str(position):
            names = checkpoint.saved_types(self._graph.store, self._params)
            self._write(self.path, names, position.notes(), position)
            self.note_kept(position)

    def save_best(self, position: Position) -> None:
        """Save the params alone: they may be the averages, from which no run carries on."""
        if self.best is not None and position.best is not None:
            saved = checkpoint.saved_types(self._graph.store, self._params)
            params = [name for name in saved if Role.of(name) is Role.PARAM]
            self._write(self.best, params, {"best": json.dumps(position.best._asdict())}, position)

    def stopped(self, problem: str, cause: str | None = None) -> Error:
        return Error(f"{problem}, so training has stopped; {self}. {cause or _ADVICE}")

    def __str__(self) -> str:
        return (
            f"{self.path} has the state after {self._kept}" if self._kept else "nothing was saved"
        )

    def _write(
        self, path: _Path, names: Iterable[str], notes: Mapping[str, str], position: Position
    ) -> None:
        def check(name: str, chunk: np.ndarray) -> None:
            """Refuse a non-finite state, which a loss taken before the update cannot show."""
            if self._is_spoiled(name, chunk):
                raise self.stopped(f"{name!r} is not finite after {position}")

        checkpoint.save(self._graph.store, path, notes, check, names, None)

    def _is_spoiled(self, name: str, tensor: np.ndarray) -> bool:
        if tensor.dtype not in dtypes.FLOATS:
            return False
        may_be_a_mask = Role.of(name) is Role.PARAM and not self._graph.variables[name].trainable
        return bool(np.isnan(tensor).any() if may_be_a_mask else not np.isfinite(tensor).all())
