"""Keeping the values that params alone decide, for as long as those stay as they are."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Sequence

from graphc.runtime.context import Buffer, Context


class KeptValue:
    """The place of one transformed value. It is empty until a transform has run, and once stale."""

    buffer: Buffer | None = None


class TransformedParams:
    """A graph's slots. Plans that transform alike share one, which the last of them frees."""

    def __init__(self) -> None:
        self._slots = weakref.WeakValueDictionary[tuple[Context, str], KeptValue]()
        self._filled: dict[frozenset[str], weakref.WeakSet[KeptValue]] = {}  # by their sources

    def slot(self, context: Context, key: str) -> KeptValue:
        return self._slots.setdefault((context, key), KeptValue())

    def fill(
        self, slots: Sequence[KeptValue], buffers: Sequence[Buffer], sources: Iterable[str]
    ) -> None:
        self._filled.setdefault(frozenset(sources), weakref.WeakSet()).update(slots)
        for slot, buffer in zip(slots, buffers, strict=True):
            slot.buffer = buffer

    def forget(self, changed: Collection[str] | None = None) -> None:
        """Empty the slots that depend on state which is about to change. By default, all."""
        for sources in list(self._filled):
            if changed is None or not sources.isdisjoint(changed):
                for slot in self._filled[sources]:
                    slot.buffer = None
                del self._filled[sources]
