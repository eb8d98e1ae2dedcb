"""A fusion: a group of nodes, with its buffers. A kernel is one fusion, or several side by side."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from graphc.fusion.group import FusionGroup
from graphc.ir.dag import Dag
from graphc.ir.op import Kind, Op


class LiveCount(NamedTuple):
    """A scalar in memory that says how many positions of every `period` are live."""

    node: int
    period: int


@dataclass(frozen=True, eq=False)
class Fusion:
    dag: Dag
    group: FusionGroup
    writes: tuple[int, ...]  # the members that are needed elsewhere
    overwrites: Mapping[int, int]  # a written member -> the source whose memory it takes
    live: Mapping[str, tuple[LiveCount, ...]] = field(default_factory=dict)  # by its kernel's axes
    conditions: tuple[tuple[int, bool], ...] = ()  # it runs only if these scalars have these values

    @cached_property
    def reads(self) -> tuple[int, ...]:
        steps = (self.dag.operands(node)[-1] for node in self.stepped)
        counts = (count.node for axis in self.live.values() for count in axis)
        return tuple(sorted({*self.group.sources, *steps, *counts, *dict(self.conditions)}))

    @cached_property
    def read_in_step(self) -> tuple[int, ...]:
        """The buffers of which it loads an element for each of its own, at the same position."""
        whole = {x.source for x in self.group.reads if x.is_of_same_element(self.dag)}
        return tuple(node for node in self.reads if node in whole)

    @cached_property
    def stepped(self) -> tuple[int, ...]:
        """In a loop's body, the buffers that are one step's slice of a longer array."""
        nodes = (*self.group.sources, *self.writes)
        return tuple(node for node in nodes if self.dag[node].op.is_step_slice)

    @cached_property
    def nodes(self) -> tuple[int, ...]:
        """The members and all that is computed on the way to them, in topological order."""
        reached = self.dag.back_to(self.reads, self.group.members)
        return tuple(node for node in reached if node not in self.reads)

    @property
    def anchor(self) -> Op | None:
        return None if self.group.anchor is None else self.dag[self.group.anchor].op

    @property
    def leader(self) -> Op:
        """The op whose kernel family computes it."""
        return self.dag[self.group.leader].op

    @cached_property
    def anchors(self) -> list[int]:
        """The members that a template computes. The others are their prologue or epilogue."""
        return [node for node in self.group.members if self.dag[node].op.kind is Kind.ANCHOR]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the `structure`, the same in any process."""
        return hashlib.sha256(repr(self.structure).encode()).hexdigest()

    @cached_property
    def structure(self) -> Hashable:
        """A key that is equal for fusions that differ only in their names and buffers."""
        dag = self.dag
        local = {node: number for number, node in enumerate(self.reads + self.nodes)}
        return (
            tuple((dag[node].type, node in self.stepped) for node in self.reads),
            tuple(local[dag.operands(node)[-1]] for node in self.stepped),
            tuple((str(dag[node].op), *map(local.get, dag.operands(node))) for node in self.nodes),
            tuple(map(local.get, self.group.members)),
            tuple((local[node], local.get(self.overwrites.get(node, -1))) for node in self.writes),
            *((axis, local[x], period) for axis, own in self.live.items() for x, period in own),
            *((local[x], side) for x, side in self.conditions),
        )
