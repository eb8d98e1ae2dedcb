"""Loads that a persistent kernel answers from registers, as `gc::Cached` in its header."""

from __future__ import annotations

from graphc.codegen import spelling
from graphc.codegen.buffers import Registers, label_of
from graphc.fusion.fusion import Fusion
from graphc.ir.scalar import Load, subexpressions


class RegisterCache:
    """The registers that outlast a step, for a loop whose extents over a tile are `visits`."""

    def __init__(
        self,
        fusion: Fusion,
        registers: Registers | None,
        visits: tuple[int, ...] | None,
        width: int,
    ) -> None:
        self._fusion, self._registers, self._visits, self._width = fusion, registers, visits, width
        self._own: dict[int, str | None] = {}

    def fetch(self, load: Load, address: str, width: int, level: int) -> str | None:
        """The expression that stands for a load of `width` elements, made at a `writer.Level`."""
        registers, fusion, node = self._registers, self._fusion, load.node
        is_indirect = next(subexpressions(load), None) is not None
        if registers is None or self._visits is None or load.guard or is_indirect:
            return None
        # In a reduction, one lane stores what all of them load.
        is_own = node in fusion.overwrites.values() and fusion.group.reduce_shape is None
        is_own &= width == self._width and node not in self._own
        if not (is_own or node in registers.fixed or node in registers.streamed):
            return None

        loops = {"step": self._visits[0]} if level > 0 and self._visits else {}
        loops |= {"i": self._width} if level > 1 else {}
        type_ = f"gc::Cached<{spelling.storage_type(load.dtype)}, {width}>"
        label, nbytes = label_of(fusion.dag, node), width * load.dtype.itemsize
        if (name := registers.claim(type_, label, nbytes, (*loops.values(),))) is None:
            return None
        name += "".join(f"[{counter}]" for counter in loops)
        if node in registers.streamed:
            return f"{name}.ahead(is_first, {address}, advance * {fusion.dag[node].type.count})"
        if is_own:
            self._own[node] = name
        return f"{name}.once(is_first, {address})"

    def copy_of(self, member: int) -> str | None:
        """Where to keep a member's new value too, since the next step will not load it."""
        # If it has not been loaded by now it is never held, since no store would renew the copy.
        name = self._own.setdefault(self._fusion.overwrites.get(member, -1), None)
        return None if name is None else f"{name}.elements"
