"""Folding a block's copies into one, wherever equal kernels follow each other in equal order."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphc.views.diagram import Arrow, Box, Diagram, Frame, Item, boxes_in
from graphc.views.wording import spanning

_LEAST_SAVED = 4  # boxes. A frame for fewer explains less than they do.
_LONGEST_BLOCK = 1000


class _Copies(NamedTuple):
    start: int
    length: int
    copies: int

    @property
    def end(self) -> int:
        return self.start + self.length * self.copies


def folded(diagram: Diagram) -> Diagram:
    """Fold each repeated block into one copy, which takes all the arrows. The boxes are mutated."""
    folder = _Folder(diagram.arrows)
    items = folder.fold(diagram.items)
    for box, copies in folder.copies.items():
        box.names, box.params = _spanning(copies, "names"), _spanning(copies, "params")
        box.distant = _spanning(copies, "distant")
    return Diagram(items, folder.arrows)


class _Folder:
    def __init__(self, arrows: list[Arrow]) -> None:
        self.arrows = arrows
        self.copies: dict[Box, list[Box]] = {}

    def fold(self, items: Sequence[Item]) -> list[Item]:
        numbers: dict[Hashable, int] = {}
        kinds = np.array([numbers.setdefault(_likeness(x), len(numbers)) for x in items])
        result: list[Item] = []
        position = 0
        for run in [*sorted(_repetitions(kinds)), _Copies(len(items), 0, 0)]:
            result += map(self._fold_inside, items[position : run.start])
            result += [self._frame(items[run.start : run.end], run)] if run.copies else []
            position = run.end
        return result

    def _fold_inside(self, item: Item) -> Item:
        return replace(item, items=self.fold(item.items)) if isinstance(item, Frame) else item

    def _frame(self, items: Sequence[Item], run: _Copies) -> Frame:
        boxes = list(boxes_in(items))
        size = len(boxes) // run.copies
        turns = {box: number // size for number, box in enumerate(boxes)}
        shown = {box: boxes[number % size] for number, box in enumerate(boxes)}
        for number, box in enumerate(boxes[:size]):
            self.copies[box] = [x for y in boxes[number::size] for x in self.copies.get(y, [y])]
        moved = (
            Arrow(shown.get(a, a), shown.get(b, b), is_carried or _differ(turns, a, b))
            for a, b, is_carried in self.arrows
        )
        self.arrows = list(dict.fromkeys(moved))
        return Frame(f"{run.copies} times", self.fold(items[: run.length]))


def _differ(turns: dict[Box, int], a: Box, b: Box) -> bool:
    return a in turns and b in turns and turns[a] != turns[b]


def _likeness(item: Item) -> Hashable:
    return item.likeness if isinstance(item, Box) else (item.loop, *map(_likeness, item.items))


def _repetitions(kinds: np.ndarray) -> list[_Copies]:
    """Find disjoint repetitions in `kinds`, taking first those that hide the most boxes."""
    found, pending = [], [(0, len(kinds))]
    while pending:
        start, end = pending.pop()
        if best := _best_repetition(kinds[start:end]):
            found.append(run := best._replace(start=start + best.start))
            pending += [(start, run.start), (run.end, end)]
    return found


def _best_repetition(kinds: np.ndarray) -> _Copies | None:
    best, most_saved = None, _LEAST_SAVED - 1
    for length in range(1, min(len(kinds) // 2, _LONGEST_BLOCK) + 1):
        # Between two breaks, each item is like the one a block's length further on.
        breaks = np.flatnonzero(np.r_[True, kinds[:-length] != kinds[length:], True])
        longest = int(np.diff(breaks).argmax())
        further = int(breaks[longest + 1] - breaks[longest] - 1) // length
        if further * length > most_saved:
            best, most_saved = _Copies(int(breaks[longest]), length, further + 1), further * length
    return best


def _spanning(copies: Sequence[Box], field: str) -> list[str]:
    texts: list[list[str]] = [getattr(box, field) for box in copies]
    return list(map(spanning, zip(*(x for x in texts if len(x) == len(texts[0])), strict=True)))
