"""Warnings about nodes that are fixed in one mode, for programs that are compiled for the other."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from graphc.ir.dag import Dag
from graphc.ir.site import warn


@dataclass(frozen=True)
class Caution:
    in_training: bool  # whether it concerns training through the node, or else evaluating it
    problem: str  # with its remedy


@dataclass
class Cautions:
    """The cautions of a graph that have not been given yet, each with its nodes."""

    pending: dict[Caution, list[int]] = field(default_factory=dict)

    def add(self, caution: Caution, node: int) -> None:
        self.pending.setdefault(caution, []).append(node)

    def give(
        self, dag: Dag, results: Collection[int], updated: Iterable[int], training: bool
    ) -> None:
        """Warn of nodes that `results` need. One that no `updated` param reaches is just frozen."""
        if not (relevant := [each for each in self.pending if each.in_training == training]):
            return
        concerned = set(dag.needed_by(results))
        if training:
            concerned &= dag.affected_by(updated)
        for caution in relevant:
            if nodes := [node for node in self.pending[caution] if node in concerned]:
                del self.pending[caution]
                more = f", and {len(nodes) - 1} more" if nodes[1:] else ""
                warn(f"{dag[nodes[0]].site}{more}: {caution.problem}")
