"""Placement: which context computes each part, and which holds each piece of state.

It comes after fusion, so a placed program runs the very kernels that an unplaced one would.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from graphc.ir.dag import Node
from graphc.ir.op import Kind
from graphc.ops.creation import Input, State
from graphc.passes.fuse import Fused
from graphc.passes.part import Part
from graphc.schedule.cost import Target, part_seconds, transfer_seconds


@dataclass
class Placement:
    parts: dict[Part, int] = field(default_factory=dict)
    states: dict[str, int] = field(default_factory=dict)
    estimated_bytes: list[int] = field(default_factory=list)


def pinned_input(node: Node) -> int | None:
    """Where a pinned input arrives. Other inputs, and constants, go wherever they are read."""
    pin = node.site.context
    return pin if isinstance(node.op, Input) and isinstance(pin, int) else None


def place(fused: Fused, targets: Sequence[Target], budgets: Sequence[float]) -> Placement:
    """List scheduling: parts go in order of their critical path, each to where it ends soonest.

    A context takes a part only while its memory budget lasts, unless no other can.
    """
    parts = fused.parts
    remaining: dict[Part, float] = {}
    for part in reversed(list(parts)):
        own = min(part_seconds(part, each.speed) + each.speed.launch for each in targets)
        remaining[part] = own + max(map(remaining.__getitem__, parts.successors(part)), default=0)
    placer = _Placer(fused, targets, budgets)
    for part in sorted(parts, key=lambda part: -remaining[part]):
        placer.assign(part)
    placer.placement.estimated_bytes = list(
        map(sum, zip(placer.lasting, placer.passing, strict=True))
    )
    return placer.placement


class _Placer:
    def __init__(self, fused: Fused, targets: Sequence[Target], budgets: Sequence[float]) -> None:
        self.targets, self.budgets, self.placement = targets, budgets, Placement()
        self.dag, updates = fused.computation.dag, fused.computation.updates
        self.graph, self.outputs = fused.parts, set(fused.computation.outputs)
        self.free_at = [0.0] * len(targets)
        self.lasting = [0] * len(targets)  # bytes of inputs, state and outputs
        self.passing = [0] * len(targets)  # the most that any one part needs besides
        self.available: dict[int, dict[int, float]] = defaultdict(dict)  # node -> context -> when
        # State lives where it is updated, so all that one part updates lives together.
        names = {node: name for name, node in updates.items()}
        self.updated = {part: [names[n] for n in part.writes if n in names] for part in fused.parts}
        self.writer = {name: part for part, names in self.updated.items() for name in names}
        self.state_bytes = {name: self.dag[node].type.nbytes for name, node in updates.items()}
        pins: dict[str, str | int | None] = {}
        for node in {node for part in fused.parts for node in part.reads}:
            if isinstance(op := self.dag[node].op, State):
                self.state_bytes[op.key] = self.dag[node].type.nbytes
                pins[op.key] = self.dag[node].site.context
        pins |= {
            name: part.group.pin for name, part in self.writer.items() if part.group.pin is not None
        }
        for name, pin in pins.items():
            if isinstance(pin, int):
                self._settle(self._homeless([name]), pin)

    def assign(self, part: Part) -> None:
        read = (op.key for node in part.reads if isinstance(op := self.dag[node].op, State))
        homeless = self._homeless([*read, *self.updated[part]])
        homes = (self.placement.states.get(name) for name in self.updated[part])
        bound = next((each for each in (*homes, part.group.pin) if isinstance(each, int)), None)

        def preference(context: int) -> tuple[float, float]:
            lasting, passing = self._bytes(part, context)
            lasting += sum(self.state_bytes[name] for name in homeless)
            needed = self.lasting[context] + lasting + max(self.passing[context], passing)
            seconds = self._finish(part, context) + self._reunion(part, context)
            return max(needed - self.budgets[context], 0), seconds

        context = min(range(len(self.targets)), key=preference) if bound is None else bound
        self.placement.parts[part] = context
        self._settle(homeless, context)
        lasting, passing = self._bytes(part, context)
        self.lasting[context] += lasting
        self.passing[context] = max(self.passing[context], passing)
        self.free_at[context] = finish = self._finish(part, context)
        for node in part.reads:
            self.available[node][context] = self._arrival(node, context)
        for node in part.writes:
            self.available[node][context] = finish

    def _homeless(self, names: Sequence[str]) -> list[str]:
        together = (
            self.updated[self.writer[name]] if name in self.writer else [name] for name in names
        )
        return list(
            {
                name: None
                for group in together
                for name in group
                if name not in self.placement.states
            }
        )

    def _settle(self, names: Sequence[str], context: int) -> None:
        self.placement.states |= dict.fromkeys(names, context)
        self.lasting[context] += sum(self.state_bytes[name] for name in names)

    def _bytes(self, part: Part, context: int) -> tuple[int, int]:
        """What the part adds to a context: for the whole call, and while it runs."""
        lasting = passing = 0
        for node in part.reads + part.writes:
            op, nbytes = self.dag[node].op, self.dag[node].type.nbytes
            if isinstance(op, State):
                passing += nbytes * (self.placement.states.get(op.key, context) != context)
            elif op.kind is Kind.STORED or node in self.outputs:
                lasting += nbytes * (context not in self.available[node])
            elif node not in part.overwrites:
                passing += nbytes
        return lasting, passing

    def _arrival(self, node: int, context: int) -> float:
        op, known = self.dag[node].op, self.available[node]
        if context in known:
            return known[context]
        if isinstance(op, State):
            known = {self.placement.states.get(op.key, context): 0.0}
        elif op.kind is Kind.STORED:
            pin = pinned_input(self.dag[node])
            known = {context if pin is None else pin: 0.0}
        source, ready = next(iter(known.items()))
        nbytes, targets = self.dag[node].type.nbytes, self.targets
        return ready + (
            transfer_seconds(nbytes, targets[source], targets[context]) if source != context else 0
        )

    def _finish(self, part: Part, context: int) -> float:
        speed = self.targets[context].speed
        start = max([self.free_at[context], *(self._arrival(node, context) for node in part.reads)])
        return start + speed.launch + part_seconds(part, speed)

    def _reunion(self, part: Part, context: int) -> float:
        """The transfer to come, if the part's only reader has another operand elsewhere."""
        readers, placed = list(self.graph.successors(part)), self.placement.parts
        siblings = self.graph.predecessors(readers[0]) if len(readers) == 1 else ()
        away = (each for each in siblings if placed.get(each, context) != context)
        if (sibling := next(away, None)) is None:
            return 0
        nbytes = min(sum(self.dag[n].type.nbytes for n in x.writes) for x in (part, sibling))
        return transfer_seconds(nbytes, self.targets[context], self.targets[placed[sibling]])


def only_on(context: int, count: int) -> list[float]:
    """Budgets that send every part which is not pinned to one context."""
    return [math.inf if each == context else 0 for each in range(count)]
