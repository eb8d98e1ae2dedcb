"""The processes that train together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

_T = TypeVar("_T")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @staticmethod
    def of(parallel: str | None) -> Team:
        return Team()

    @property
    def share(self) -> tuple[int, int]:
        return self.rank, self.size

    def first_does(self, what: str, function: Callable[[], _T]) -> _T:
        return function()
