"""Keeping the ranks' copies and shards of a graph's state in agreement. Rank 0's value counts."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from graphc.errors import Error
from graphc.ir.sharding import Split
from graphc.ir.types import TensorType
from graphc.model import sharded_checkpoint
from graphc.model.faults import FaultWatch
from graphc.runtime.ranks.group import ProcessGroup

_Writer = Callable[[Path, Mapping[str, TensorType], Mapping[str, str], Iterable[np.ndarray]], None]


class _Replicated(Protocol):
    """What `Replicas` needs of its store."""

    faults: FaultWatch

    def peek(self, name: str) -> np.ndarray: ...

    def put(self, name: str, data: np.ndarray, split: Split | None) -> None: ...


class Replicas:
    """The state that the ranks have agreed on, and this rank's changes to it since.

    A rank may change state by itself, and tells the others when they next meet.
    The caller holds the store's lock.
    """

    def __init__(self, store: _Replicated, group: ProcessGroup) -> None:
        self._store, self.group = store, group
        self._splits: dict[str, Split | None] = {}  # of the agreed state; alike on all ranks
        self._changed: set[str] = set()  # here, since it was agreed
        self._assigned: dict[str, np.ndarray] = {}  # on rank 0, the new values of split state
        self._clearings = store.faults.clearings
        self.is_fully_sharded = False  # by any program, so that no rank may have room for it all

    @property
    def has_news(self) -> bool:
        """Whether the ranks must `reconcile` before they run a program."""
        faults = self._store.faults
        return bool(self._changed) or faults.is_raised or faults.clearings != self._clearings

    def is_split(self, name: str) -> bool:
        return self._splits.get(name) is not None

    def note_changes(self, names: Iterable[str]) -> None:
        self._changed.update(name for name in names if name in self._splits)

    def takes_over(self, name: str, new_value: Callable[[], np.ndarray]) -> bool:
        """Note an assignment. One to split state is kept here, since the store holds a shard."""
        if not self.is_split(name):
            self.note_changes([name])
        elif self.group.rank == 0:
            self._assigned[name] = new_value()
            self._changed.add(name)
        return self.is_split(name)

    def reconcile(self, purpose: str) -> None:
        """Spread the changes, collectively. All raise any rank's pending fault, to stay in step."""
        fault = None
        try:
            self._store.faults.check(wait=True)
        except Error as error:
            fault = error
        self._clearings = self._store.faults.clearings
        news = self.group.share(purpose, (fault, self._changed))
        if faults := [fault for fault, _ in news if fault is not None]:
            raise faults[0]
        for name in sorted({name for _, changed in news for name in changed}):
            whole = self._assigned.pop(name, None) if self.is_split(name) else self._on_first(name)
            self._hand_out(name, whole, self._splits[name])

    def arrange(self, splits: Mapping[str, Split | None]) -> None:
        """Give each rank a copy or its shard of some state, as `splits` say. Collective."""
        if not splits.items() <= self._splits.items():
            for name in sorted(name for name, _ in splits.items() - self._splits.items()):
                self._hand_out(name, self._on_first(name), splits[name])

    def adopt(self, names: Iterable[str]) -> None:
        """Replicate the state that the ranks have not agreed on yet. Collective."""
        self.arrange({name: None for name in names if name not in self._splits})

    def make_whole(self, names: Iterable[str]) -> None:
        """Gather state for a program of this rank alone. Collective, if any of it is split."""
        if split := sorted(filter(self.is_split, names)):
            self.reconcile(f"uses all of {split[0]!r}, which is split among the ranks,")
            self.arrange(dict.fromkeys(split))

    def whole(self, name: str) -> np.ndarray:
        """Return the whole value of split state, which stays split. Collective."""
        self.reconcile(purpose := f"reads {name!r}, which is split among the ranks,")
        shard, split = self._store.peek(name), self._splits[name]
        assert split is not None
        return np.concatenate(self.group.share(purpose, shard), split.axis)

    def export(self, names: Iterable[str], save: Callable[[Iterator[Any]], None]) -> None:
        """Have rank 0 save the state. Collective: no rank goes on before it has."""
        self.reconcile(purpose := "saves the graph")
        values, failure = map(self._on_first, names), None
        try:
            if self.group.rank == 0:
                save(values)
        except Error as error:
            failure = error
        for _ in values:  # every rank takes part in every gather, even after a failure
            pass
        self.group.on_first(purpose, lambda: failure)

    def save_shards(
        self, path: Path, types: Mapping[str, TensorType], notes: Mapping[str, str], write: _Writer
    ) -> None:
        """Have each rank write its shards, and then rank 0 the rest, at `path`. Collective."""
        self.reconcile(purpose := "saves a sharded checkpoint")
        group, peek = self.group, self._store.peek
        split = {x: (type_, own) for x, type_ in types.items() if (own := self._splits.get(x))}
        whole = {name: type_ for name, type_ in types.items() if name not in split}
        shards = {
            x: TensorType(y.shape_of(z.extents, group.rank), z.dtype) for x, (z, y) in split.items()
        }
        folder = group.on_first(purpose, lambda: sharded_checkpoint.new_folder(path))

        def finish() -> None:
            for rank in range(group.size):
                if not sharded_checkpoint.file_of(folder, rank).exists():
                    raise Error(
                        f"cannot write {path}: rank 0 does not see what rank {rank} has written."
                        " Name a folder that all the ranks share, or save with sharded=False"
                    )
            own = {
                "graphc": sharded_checkpoint.FORMAT,
                sharded_checkpoint.NOTE: sharded_checkpoint.note_of(folder, split),
            }
            write(path, whole, {**notes, **own}, map(peek, whole))
            sharded_checkpoint.remove_folders(path, kept=folder)

        try:
            group.on_each(
                purpose,
                lambda: write(
                    sharded_checkpoint.file_of(folder, group.rank), shards, {}, map(peek, shards)
                ),
            )
            group.on_first(purpose, finish)
        except Error:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def take_shards(self, shards: Mapping[str, tuple[np.ndarray, Split]]) -> None:
        """Set state of which each rank has read its own shard. Collective."""
        self.reconcile("restores a sharded checkpoint")
        self.is_fully_sharded = True
        for name, (own, split) in shards.items():
            self._keep(name, own, split)

    def _on_first(self, name: str) -> np.ndarray | None:
        """Return a state's whole value on rank 0, and None on the others. Collective."""
        if (split := self._splits.get(name)) is None:
            return None if self.group.rank else self._store.peek(name)
        shard = self._store.peek(name)
        with self.group.together(f"gathers {name!r}") as comm:
            shards = comm.gather(shard)
        return None if self.group.rank else np.concatenate(shards, split.axis)

    def _hand_out(self, name: str, whole: np.ndarray | None, split: Split | None) -> None:
        with self.group.together(f"takes {name!r} from rank 0") as comm:
            if split is None:
                own = comm.bcast(whole)
            else:
                ends = [each.stop for each in split.ranges[:-1]]
                own = comm.scatter(None if whole is None else np.split(whole, ends, split.axis))
        self._keep(name, own, split)

    def _keep(self, name: str, own: np.ndarray, split: Split | None) -> None:
        self._store.put(name, own, split and Split(split.axis, (split.sizes[self.group.rank],)))
        self._splits[name] = split
        self._changed.discard(name)
