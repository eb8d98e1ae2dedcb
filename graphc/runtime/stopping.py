"""Ending while loops that have no bound, when a wait is interrupted.

Each context that runs such loops has a word that they poll. An interrupt sets them all, and the
next call lowers its own in stream order, behind the calls that are to end.
"""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from graphc.runtime.context import Buffer, Context

POLLED_EVERY = 16  # steps, since a GPU reads the word from the host's memory
_SPIN_SECONDS, _NAP_SECONDS = 2e-3, 2e-4
_ZERO = np.broadcast_to(np.uint8(0), 4)

_words: dict[Context, Buffer] = {}


def stop_word(context: Context) -> Buffer:
    if context not in _words:
        _words[context] = context.allocate_visible()
    return _words[context]


def is_stopping(context: Context) -> bool:
    return bool(_bytes(stop_word(context))[0])


def stop_loops() -> None:
    for word in list(_words.values()):
        _bytes(word)[0] = 1


def resume_loops(context: Context) -> None:
    if is_stopping(context):
        context.write(stop_word(context), _ZERO)


def wait_interruptibly(is_done: Callable[[], bool]) -> None:
    """Poll before a wait that Python cannot interrupt, if there are loops that may never end."""
    start = time.monotonic()
    try:
        while _words and not is_done():
            if time.monotonic() - start > _SPIN_SECONDS:
                time.sleep(_NAP_SECONDS)
    except BaseException:
        stop_loops()
        raise


def _bytes(word: Buffer) -> np.ndarray:
    assert word.host is not None
    return word.host
