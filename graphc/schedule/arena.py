"""Dealing out one block of memory to buffers whose lifetimes are known."""

from __future__ import annotations

import bisect

from graphc.artifact import ALIGNMENT


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Arena:
    """A best-fit allocator of offsets, which grows at the end when nothing fits."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # start and end, in order

    def allocate(self, nbytes: int) -> int:
        needed = aligned(nbytes)
        if fitting := [gap for gap in self._gaps if gap[1] - gap[0] >= needed]:
            start, end = gap = min(fitting, key=lambda gap: gap[1] - gap[0])
            at = self._gaps.index(gap)
            self._gaps[at : at + 1] = [(start + needed, end)] if start + needed < end else []
            return start
        ends_in_gap = self._gaps and self._gaps[-1][1] == self.size
        start = self._gaps.pop()[0] if ends_in_gap else self.size
        self.size = start + needed
        return start

    def release(self, start: int, nbytes: int) -> None:
        end = start + aligned(nbytes)
        at = bisect.bisect(self._gaps, (start, end))
        if at < len(self._gaps) and self._gaps[at][0] == end:
            end = self._gaps.pop(at)[1]
        if at > 0 and self._gaps[at - 1][1] == start:
            at -= 1
            start = self._gaps.pop(at)[0]
        self._gaps.insert(at, (start, end))
