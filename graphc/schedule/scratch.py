"""A context's scratch memory, which its streams share without ever waiting for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphc.schedule.arena import aligned
from graphc.schedule.streams import VectorClocks


class Lifetime(NamedTuple):
    nbytes: int
    users: list[int]  # steps, of which the first writes it


def pack(buffers: Sequence[Lifetime], clocks: VectorClocks) -> tuple[list[int], int]:
    """Return an offset for each buffer, and the size that they need in all.

    Two buffers may overlap if the clocks order all the users of one before the other's first. The
    largest are placed first, each in the lowest gap that fits it.
    """
    order = sorted(range(len(buffers)), key=lambda number: -buffers[number].nbytes)
    last_uses, known = clocks.compared([buffers[number].users for number in order])
    starts, ends = np.zeros((2, len(buffers)), np.int64)
    for n, number in enumerate(order):
        is_over = (last_uses[:, :n] <= known[:, n, None]).all(0)
        is_to_come = (last_uses[:, n, None] <= known[:, :n]).all(0)
        others = np.flatnonzero(~(is_over | is_to_come))
        others = others[starts[others].argsort()]
        gaps, nbytes = (
            np.maximum.accumulate(np.append(0, ends[others])),
            aligned(buffers[number].nbytes),
        )
        starts[n] = gaps[np.append(starts[others] - gaps[:-1] >= nbytes, True).argmax()]
        ends[n] = starts[n] + nbytes
    return starts[np.argsort(order)].tolist(), int(ends.max(initial=0))
