"""What type rules take on trust of sizes that are not numbers yet.

A program checks them by inferring types again, with numbers. An export must know them in advance.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Assumption(NamedTuple):
    """`low` is at most `high`, wherever `given` is positive. All three are sizes."""

    low: Any
    high: Any
    given: Any


_noted = ContextVar[list[Assumption] | None]("assumptions", default=None)


def assume_at_most(low: Any, high: Any, given: Any = 1) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(Assumption(low, high, given))


@contextmanager
def collected() -> Iterator[list[Assumption]]:
    token = _noted.set(noted := list[Assumption]())
    try:
        yield noted
    finally:
        _noted.reset(token)
