"""The family of scatters, which sum and write the rows that sorted ids name, without atomics."""

from __future__ import annotations

from collections.abc import Container, Iterator

from graphc.card import Card
from graphc.fusion.fusion import Fusion
from graphc.fusion.group import FusionGroup
from graphc.ir.dag import Computation, Dag
from graphc.kernels.config import KernelConfig, dividing, widest_vector
from graphc.kernels.family import Family, LoweringOptions
from graphc.kernels.scatter.config import ScatterConfig, rows_of
from graphc.kernels.scatter.lowering import lower_scatters
from graphc.ops.scatter_rows import ChunkSum, GatherRows, ScatterRows, SegmentSum


class ScatterFamily(Family):
    """A segment sum takes in maps as its epilogue, and then the writes of their rows."""

    ops = SegmentSum, ScatterRows

    def rewrite(self, computation: Computation, options: LoweringOptions) -> Computation:
        return lower_scatters(computation, may_chunk=not options.is_batch_invariant)

    def admits(self, dag: Dag, group: FusionGroup, other: FusionGroup) -> bool:
        op = dag[group.leader].op
        return not isinstance(op, ScatterRows | ChunkSum) and other.is_epilogue_of(group)

    def owner_of_write(
        self, dag: Dag, write: FusionGroup, producer: FusionGroup, stored: Container[int]
    ) -> FusionGroup | None:
        """The producer may read of the table only those very rows that are written."""
        node, members = write.leader, producer.members
        table, ids, live, _ = dag.operands(node)
        owner = write if producer.is_map else producer
        kin = [n for n in members if isinstance(dag[n].op, self.ops)]
        if owner.anchor not in (node, *kin) or producer.elements != write.elements:
            return None
        if any(rows_of(dag, each) != rows_of(dag, node) for each in kin):
            return None
        if any(dag.operands(n)[1:3] != [ids, live] for n in kin if dag[n].op.writes_in_place):
            return None
        state = set(dag.back_to(stored, [table]))
        operands = (x for member in members for x in dag.operands(member))
        computed = (n for n in dag.back_to(stored, operands) if n not in stored and n not in state)
        for each in (*members, *computed):
            is_own = isinstance(dag[each].op, GatherRows) and dag.operands(each) == [table, ids]
            if not is_own and state.intersection(dag.operands(each)):
                return None
        return owner

    def can_overwrite(self, dag: Dag, state: int, new: int) -> bool | None:
        return dag[new].op.writes_in_place or None  # lowering leaves only those that are safe

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        op, shape = fusion.leader, rows_of(fusion.dag, fusion.group.leader)
        width = dividing(widest_vector(fusion), shape.inner)
        yield ScatterConfig(shape, width, op if isinstance(op, SegmentSum) else None)
