"""Keeping a run's checkpoint up to date, and only ever with a good state."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.state import Role
from graphc.model import checkpoint
from graphc.model.graph import Graph
from graphc.runtime.ranks.group import Alone, ProcessGroup
from graphc.training.position import Position

Ranks = ProcessGroup | Alone

SECONDS_BETWEEN_SAVES = 1.0  # at least, after an epoch
SECONDS_WITHOUT_A_SAVE = 300.0  # at most, within one
_ADVICE = "A lower `lr`, `max_grad_norm` or standardized inputs may help; --debug finds the cause"


class Checkpointer:
    """Saves and restores a training run's checkpoint. Without a path it does nothing."""

    def __init__(self, graph: Graph, path: str | os.PathLike[str] | None, ranks: Ranks) -> None:
        self.path, self._graph, self._ranks = path, graph, ranks
        self._kept: str | None = None  # the position that the file has
        self._saved_at = time.monotonic()

    def restore(self) -> Mapping[str, str] | None:
        """Restore the checkpoint, if any, and return its notes. Only rank 0 need see the file."""
        store = self._graph.store

        def restore() -> tuple[dict[str, str] | None, dict[str, str]]:
            if self.path is None or not os.path.exists(self.path):
                return None, store.notes
            self._graph.restore(self.path)
            return checkpoint.read_notes(self.path), store.notes

        notes, store.notes = self._ranks.on_first("restores the checkpoint", restore)
        return notes

    def note_kept(self, position: Position) -> None:
        self._kept, self._saved_at = str(position), time.monotonic()

    def is_due(self, after_an_epoch: bool) -> bool:
        def is_due() -> bool:
            seconds = time.monotonic() - self._saved_at
            if after_an_epoch:
                return self._kept is None or seconds >= SECONDS_BETWEEN_SAVES
            return seconds >= SECONDS_WITHOUT_A_SAVE

        return self.path is not None and self._ranks.on_first("decides whether to save", is_due)

    def save(self, position: Position) -> None:
        def check(name: str, chunk: np.ndarray) -> None:
            """Refuse a non-finite state, which a loss taken before the update cannot show."""
            if self._is_spoiled(name, chunk):
                raise self.stopped(f"{name!r} is not finite after {position}")

        if self.path is not None and self._kept != str(position):
            checkpoint.save(self._graph.store, self.path, position.notes(), check)
            self.note_kept(position)

    def stopped(self, problem: str, cause: str | None = None) -> Error:
        return Error(f"{problem}, so training has stopped; {self}. {cause or _ADVICE}")

    def __str__(self) -> str:
        return (
            f"{self.path} has the state after {self._kept}" if self._kept else "nothing was saved"
        )

    def _is_spoiled(self, name: str, tensor: np.ndarray) -> bool:
        if tensor.dtype not in dtypes.FLOATS:
            return False
        may_be_a_mask = Role.of(name) is Role.PARAM and not self._graph.variables[name].trainable
        return bool(np.isnan(tensor).any() if may_be_a_mask else not np.isfinite(tensor).all())
