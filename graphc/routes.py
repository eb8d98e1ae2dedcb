"""Routes: which bytes of an array each rank sends to each other in a collective."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

ALL_GATHER, ALL_TO_ALL, RESPLIT = "all-gather", "all-to-all", "resplit"


class Message(NamedTuple):
    """The bytes of a buffer that go to a rank, or come from it."""

    peer: int
    offset: int
    nbytes: int


class Route(NamedTuple):
    """How one array travels in an exchange. Both ends' buffers are in the order of the ranks.

    Rank s sends rank d so many `unit`s of bytes: in an all-gather all its `sources[s]`; in an
    all-to-all `sources[s] * destinations[d]`; and in a resplit those of its range that are in d's.
    If it `is_ragged`, only the first units of each message matter, and each call counts them.
    """

    kind: str
    unit: int
    sources: tuple[int, ...]
    destinations: tuple[int, ...] = ()
    is_ragged: bool = False

    def sends(self, rank: int) -> list[Message]:
        if self.kind == ALL_GATHER:
            nbytes = self.unit * self.sources[rank]
            return [Message(peer, 0, nbytes) for peer in range(len(self.sources)) if nbytes]
        return self._messages(rank, self.sources, self.destinations)

    def receives(self, rank: int) -> list[Message]:
        return self._messages(rank, self.destinations, self.sources)

    def traffic(self, rank: int) -> tuple[int, int]:
        """Return the bytes that a rank sends to the others, and that it receives from them.

        Of a ragged route it is the average, since each unit goes to one rank only.
        """
        own, whole = self.sources[rank], sum(self.sources)
        if self.kind == ALL_GATHER:
            return self.unit * own * (len(self.sources) - 1), self.unit * (whole - own)
        wanted = self.destinations[rank]
        if self.kind == ALL_TO_ALL:
            sent, received = own * (sum(self.destinations) - wanted), wanted * (whole - own)
            share = len(self.sources) if self.is_ragged else 1
            return self.unit * sent // share, self.unit * received // share
        kept = sum(each.nbytes for each in self.sends(rank) if each.peer == rank)
        return self.unit * own - kept, self.unit * wanted - kept

    def _messages(self, rank: int, own: Sequence[int], others: Sequence[int]) -> list[Message]:
        if self.kind == RESPLIT:
            start = sum(own[:rank])
            ends = [min(max(x - start, 0), own[rank]) for x in itertools.accumulate(others)]
        else:
            scale = 1 if self.kind == ALL_GATHER else own[rank]
            ends = [scale * x for x in itertools.accumulate(others)]
        pairs = enumerate(itertools.pairwise([0, *(self.unit * x for x in ends)]))
        return [Message(peer, start, end - start) for peer, (start, end) in pairs if end > start]
