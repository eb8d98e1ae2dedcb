"""What the compiler knows of a GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from graphc.errors import Error

OLDEST_CAPABILITY = 75
# For planning without a GPU: the T4, A100, A10, L40 and H100.
_TYPICAL_MULTIPROCESSORS = {75: 40, 80: 108, 86: 72, 89: 142, 90: 132}
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # for a block; else 99


@dataclass(frozen=True)
class Card:
    """Plans depend on these fields alone, so equal cards give equal bits."""

    capability: int
    multiprocessors: int

    @property
    def arch(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def largest_cluster(self) -> int:
        """The most blocks that can run together and reach each other's shared memory."""
        return 8 if self.capability == 90 else 1

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB.get(self.capability, 99) << 10

    @staticmethod
    def weakest(cards: Sequence[Card]) -> Card:
        """What is planned for it runs on any of them."""
        return Card(min(x.capability for x in cards), min(x.multiprocessors for x in cards))

    @staticmethod
    def typical(arch: str) -> Card:
        """A common card of the architecture that nvcc calls `arch`."""
        match = re.fullmatch(r"sm_(\d{2,3})[af]?", arch)
        if not match or int(match[1]) < OLDEST_CAPABILITY:
            raise Error(f"unknown architecture {arch!r}; give sm_75 or later, such as sm_90a")
        return Card(int(match[1]), _TYPICAL_MULTIPROCESSORS.get(int(match[1]), 132))


H100 = Card.typical("sm_90a")
