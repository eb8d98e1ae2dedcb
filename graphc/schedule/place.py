"""Placement: which context computes each fusion, and which holds each piece of state.

It comes after fusion, so a placed program runs the very kernels that an unplaced one would.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from graphc.fusion.fuser import FusedGraph
from graphc.fusion.fusion import Fusion
from graphc.ir.dag import Node
from graphc.ir.op import Kind
from graphc.ops.creation import Input, State
from graphc.schedule.cost import Target, fusion_seconds, transfer_seconds


@dataclass
class Placement:
    fusions: dict[Fusion, int] = field(default_factory=dict)
    states: dict[str, int] = field(default_factory=dict)
    estimated_bytes: list[int] = field(default_factory=list)


def pinned_input(node: Node) -> int | None:
    """Return the context of a pinned input. Other inputs and constants go where they are read."""
    pin = node.site.context
    return pin if isinstance(node.op, Input) and isinstance(pin, int) else None


def place(fused: FusedGraph, targets: Sequence[Target], budgets: Sequence[float]) -> Placement:
    """Place the fusions by list scheduling: longest critical path first, where each ends soonest.

    A context takes a fusion only while its memory budget lasts, unless no other can.
    """
    fusions = fused.fusions
    remaining: dict[Fusion, float] = {}
    for fusion in reversed(list(fusions)):
        own = min(fusion_seconds(fusion, each.speed) + each.speed.launch for each in targets)
        remaining[fusion] = own + max(
            map(remaining.__getitem__, fusions.successors(fusion)), default=0
        )
    placer = _Placer(fused, targets, budgets)
    for fusion in sorted(fusions, key=lambda fusion: -remaining[fusion]):
        placer.assign(fusion)
    placer.placement.estimated_bytes = list(
        map(sum, zip(placer.lasting, placer.passing, strict=True))
    )
    return placer.placement


class _Placer:
    def __init__(
        self, fused: FusedGraph, targets: Sequence[Target], budgets: Sequence[float]
    ) -> None:
        self.targets, self.budgets, self.placement = targets, budgets, Placement()
        self.dag, updates = fused.computation.dag, fused.computation.updates
        self.graph, self.outputs = fused.fusions, set(fused.computation.outputs)
        self.free_at = [0.0] * len(targets)
        self.lasting = [0] * len(targets)  # bytes of inputs, state and outputs
        self.passing = [0] * len(targets)  # the most that any one fusion needs besides
        self.available: dict[int, dict[int, float]] = defaultdict(dict)  # node -> context -> when
        # State lives where it is updated, so all that one fusion updates lives together.
        names = {node: name for name, node in updates.items()}
        self.updated = {
            fusion: [names[n] for n in fusion.writes if n in names] for fusion in fused.fusions
        }
        self.writer = {name: fusion for fusion, names in self.updated.items() for name in names}
        self.state_bytes = {name: self.dag[node].type.nbytes for name, node in updates.items()}
        pins: dict[str, str | int | None] = {}
        for node in {node for fusion in fused.fusions for node in fusion.reads}:
            if isinstance(op := self.dag[node].op, State):
                self.state_bytes[op.key] = self.dag[node].type.nbytes
                pins[op.key] = self.dag[node].site.context
        pins |= {name: x.group.pin for name, x in self.writer.items() if x.group.pin is not None}
        for name, pin in pins.items():
            if isinstance(pin, int):
                self._settle(self._homeless([name]), pin)

    def assign(self, fusion: Fusion) -> None:
        read = (op.key for node in fusion.reads if isinstance(op := self.dag[node].op, State))
        homeless = self._homeless([*read, *self.updated[fusion]])
        homes = (self.placement.states.get(name) for name in self.updated[fusion])
        bound = next((each for each in (*homes, fusion.group.pin) if isinstance(each, int)), None)

        def preference(context: int) -> tuple[float, float]:
            lasting, passing = self._bytes(fusion, context)
            lasting += sum(self.state_bytes[name] for name in homeless)
            needed = self.lasting[context] + lasting + max(self.passing[context], passing)
            seconds = self._finish(fusion, context) + self._reunion(fusion, context)
            return max(needed - self.budgets[context], 0), seconds

        context = min(range(len(self.targets)), key=preference) if bound is None else bound
        self.placement.fusions[fusion] = context
        self._settle(homeless, context)
        lasting, passing = self._bytes(fusion, context)
        self.lasting[context] += lasting
        self.passing[context] = max(self.passing[context], passing)
        self.free_at[context] = finish = self._finish(fusion, context)
        for node in fusion.reads:
            self.available[node][context] = self._arrival(node, context)
        for node in fusion.writes:
            self.available[node][context] = finish

    def _homeless(self, names: Sequence[str]) -> list[str]:
        together = (
            self.updated[self.writer[name]] if name in self.writer else [name] for name in names
        )
        wanted = dict.fromkeys(name for group in together for name in group)
        return [name for name in wanted if name not in self.placement.states]

    def _settle(self, names: Sequence[str], context: int) -> None:
        self.placement.states |= dict.fromkeys(names, context)
        self.lasting[context] += sum(self.state_bytes[name] for name in names)

    def _bytes(self, fusion: Fusion, context: int) -> tuple[int, int]:
        """Return the bytes that a fusion adds to a context: for the call, and while it runs."""
        lasting = passing = 0
        for node in fusion.reads + fusion.writes:
            op, nbytes = self.dag[node].op, self.dag[node].type.nbytes
            if isinstance(op, State):
                passing += nbytes * (self.placement.states.get(op.key, context) != context)
            elif op.kind is Kind.STORED or node in self.outputs:
                lasting += nbytes * (context not in self.available[node])
            elif node not in fusion.overwrites:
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

    def _finish(self, fusion: Fusion, context: int) -> float:
        speed = self.targets[context].speed
        start = max(
            [self.free_at[context], *(self._arrival(node, context) for node in fusion.reads)]
        )
        return start + speed.launch + fusion_seconds(fusion, speed)

    def _reunion(self, fusion: Fusion, context: int) -> float:
        """Return the time of a later transfer, if the only reader has an operand elsewhere."""
        readers, placed = list(self.graph.successors(fusion)), self.placement.fusions
        siblings = self.graph.predecessors(readers[0]) if len(readers) == 1 else ()
        away = (each for each in siblings if placed.get(each, context) != context)
        if (sibling := next(away, None)) is None:
            return 0
        nbytes = min(sum(self.dag[n].type.nbytes for n in x.writes) for x in (fusion, sibling))
        return transfer_seconds(nbytes, self.targets[context], self.targets[placed[sibling]])


def only_on(context: int, count: int) -> list[float]:
    """Return budgets that send every fusion which is not pinned to one context."""
    return [math.inf if each == context else 0 for each in range(count)]
