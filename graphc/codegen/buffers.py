"""What a fusion's code is told of its buffers: their names, and which need not be loaded afresh."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from graphc.codegen import spelling
from graphc.codegen.statements import Declare
from graphc.ir.dag import Dag
from graphc.ir.state import Role
from graphc.ops.creation import Input, State

HELD_WORDS = 144  # of a thread's 255 registers. The rest are for the work itself.


@dataclass
class Registers:
    """Deals out the registers that last from one step of a persistent kernel to the next."""

    fixed: Collection[int]  # nodes that are the same in every step
    streamed: Collection[int]  # nodes that are slices of an array, which can be loaded a step early
    declarations: list[Declare] = field(default_factory=list)
    words: int = 0

    def claim(self, type_: str, label: str, nbytes: int, extents: tuple[int, ...]) -> str | None:
        """The name of an array of items of `nbytes`, if there is room for it."""
        words = math.prod(extents) * -(-nbytes // 4)
        if self.words + words > HELD_WORDS:
            return None
        self.words += words
        name = f"{spelling.identifier(label)}_held{len(self.declarations)}"
        self.declarations.append(Declare(type_, name, extents))
        return name


class Buffers(dict[int, str]):
    """The pointer to each node. With `registers`, a thread does the same work in every step."""

    def __init__(self, names: Mapping[int, str], registers: Registers | None = None) -> None:
        super().__init__(names)
        self.registers = registers


def label_of(dag: Dag, node: int) -> str:
    """What the user would call a node."""
    if isinstance(op := dag[node].op, Input | State):
        return op.key.removeprefix(Role.OPTIMIZER.value)
    return dag[node].site.label
