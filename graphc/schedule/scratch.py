"""A context's scratch memory, which its streams share without ever waiting for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from graphc.artifact import STREAM_COUNT
from graphc.schedule.arena import Arena
from graphc.schedule.streams import VectorClocks

_APART = 1 << 60  # where the streams' arenas lie until their sizes are known


class Allocation(NamedTuple):
    address: int
    nbytes: int
    stream: int  # which takes it back


class ScratchAllocator:
    """An arena for each stream, which takes a block back once it knows that its users are done."""

    def __init__(self, clocks: VectorClocks) -> None:
        self._clocks = clocks
        self._arenas = [Arena(stream * _APART) for stream in range(STREAM_COUNT)]
        self._retired: dict[int, dict[Allocation, Sequence[int]]] = defaultdict(dict)
        self._last_release: dict[int, int] = {}

    @property
    def size(self) -> int:
        return sum(arena.size for arena in self._arenas)

    def offset(self, block: Allocation) -> int:
        arena, within = divmod(block.address, _APART)
        return within + sum(each.size for each in self._arenas[:arena])

    def retire(self, block: Allocation, users: Sequence[int]) -> None:
        self._retired[block.stream][block] = users

    def allocate(self, nbytes: int, stream: int, slot: int) -> Allocation:
        self._take_back(stream, stream, slot)
        return Allocation(self._arena_for(nbytes, stream, slot).allocate(nbytes), nbytes, stream)

    def _arena_for(self, nbytes: int, stream: int, slot: int) -> Arena:
        """Choose an arena. Before growing, a stream takes what it knows that another has left."""
        own = self._arenas[stream]
        if own.has_gap(nbytes):
            return own
        for other, released in self._last_release.items():
            if self._clocks.precedes(released, slot) and self._arenas[other].has_gap(nbytes):
                return self._arenas[other]
        for other in self._retired.keys() - {stream}:
            self._take_back(other, stream, slot)
        return own

    def _take_back(self, owner: int, stream: int, slot: int) -> None:
        for block, users in list(self._retired[owner].items()):
            if all(self._clocks.precedes(user, slot) for user in users):
                del self._retired[owner][block]
                self._arenas[stream].release(block.address, block.nbytes)
                self._last_release[stream] = slot
