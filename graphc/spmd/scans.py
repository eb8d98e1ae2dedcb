"""The sharding of scans.

Each rank runs a loop of its own, so no collective can stand in a body. A loop is split if its
steps need none, as a recurrent layer is along its batch, and is otherwise repeated whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from graphc.ir.sharding import REPLICATED, Sharding, Split
from graphc.ir.types import TensorType
from graphc.ops.scan import Carry, Scan


class StartOver(Exception):
    """Sharding has learnt something at the end of a body that its beginning depends on."""


class ScanShardings:
    """What sharding has learnt of the scans. It only grows, so the attempts come to an end."""

    def __init__(self) -> None:
        self._whole: set[str] = set()
        self._carries: dict[Carry, Split] = {}

    def is_whole(self, loops: frozenset[str]) -> bool:
        return not self._whole.isdisjoint(loops)

    def of_carry(self, op: Carry) -> Sharding:
        return REPLICATED if op.loop in self._whole else self._carries.get(op, REPLICATED)

    def repeat_whole(self, loops: frozenset[str]) -> NoReturn:
        assert not loops <= self._whole, "the next attempt would be the same"
        self._whole |= loops
        raise StartOver

    def of_results(
        self,
        op: Scan,
        around: frozenset[str],
        types: Sequence[TensorType],
        operands: Sequence[Sharding],
    ) -> list[Sharding]:
        """Return the shardings of the carries and of one step's ys, given the operands'."""
        count, known = op.carries, len(self._carries)
        if op.loop in self._whole:
            return [REPLICATED] * (len(operands) - count)
        if self.is_whole(around):  # split results would need a collective in the outer body
            self.repeat_whole(frozenset({op.loop}))
        carries = [Carry(op.loop, n, types[n].shape, types[n].dtype) for n in range(count)]
        for carry, sharding in zip(carries * 2, operands, strict=False):
            if isinstance(sharding, Split):
                self._carries.setdefault(carry, sharding)
        if len(self._carries) > known:
            raise StartOver
        ys = (each if isinstance(each, Split) else REPLICATED for each in operands[2 * count :])
        return [*map(self.of_carry, carries), *ys]
