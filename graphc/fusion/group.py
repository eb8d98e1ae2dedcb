"""A group of roots that one loop can compute, and when two groups can be one."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace

from graphc.ir.dag import Dag
from graphc.ir.index import Index
from graphc.ir.op import Kind
from graphc.ir.reduce_shape import ReduceShape
from graphc.ir.scalar import loads_in
from graphc.ir.trace import Tracer
from graphc.ir.types import TupleType

# Beyond these a kernel gains little, and registers and compile time suffer.
_MOST_MEMBERS = 32
_MOST_SOURCES = 64


@dataclass(frozen=True)
class Read:
    """One way in which a root reads memory while it visits `visits` elements."""

    source: int
    visits: int
    offset: Index | None  # in terms of the visited element; None if it follows no pattern

    @property
    def element(self) -> Index:
        return Index.variable("element", self.visits)

    def is_of_same_element(self, dag: Dag) -> bool:
        return dag[self.source].type.count == self.visits and self.offset == self.element

    def is_of_own_row(self, dag: Dag, shape: ReduceShape | None) -> bool:
        count = dag[self.source].type.count
        if shape is None or (count, self.visits) != (shape.count, shape.elements):
            return False
        outer = self.element // (shape.length * shape.inner)
        return self.offset == outer * shape.inner + self.element % shape.inner


@dataclass(frozen=True)
class FusionGroup:
    """A map over `elements`; or reductions of rows, with maps; or an anchor and its epilogue.

    Every member has either all the elements, or one for each row. All visit them in row-major
    order, so a member can take another's value from a register.
    """

    members: tuple[int, ...]
    leader: int  # the member whose kernel family computes the group
    reads: tuple[Read, ...]
    elements: int
    reduce_shape: ReduceShape | None = None
    anchor: int | None = None
    pin: str | int | None = None

    @staticmethod
    def of(dag: Dag, root: int, stored: Container[int]) -> FusionGroup:
        """Make the group of one root, with all that it loads from the `stored` nodes."""
        (op, type_, site, _), operands = dag[root], dag.operands(root)
        is_reduction = op.kind is Kind.REDUCTION
        node = operands[-1] if is_reduction or op.writes_in_place else root  # which it visits
        types = type_.members if isinstance(type_, TupleType) else [dag[node].type]
        count, reads = max(each.count for each in types), []
        if op.kind is not Kind.ANCHOR or node != root:
            tracer, element = Tracer(dag, stored), Index.variable("element", count)
            value = (tracer.compute_at if node == root else tracer.read_at)(node, element)
            reads = [Read(load.node, count, load.offset) for load in loads_in(value)]
        behind = dag.back_to(stored, operands)
        apart = dag.back_to(stored, (x for x in (*behind, root) if dag[x].op.is_barrier))
        reads = [replace(x, offset=None) if x.source in apart else x for x in reads]
        loaded = {read.source for read in reads}
        others = [x for x in behind if x not in loaded]
        others += dag.back_to(stored, operands[:-1]) if op.writes_in_place else ()
        reads += [Read(x, 0, None) for x in others if x in stored]
        shape = op.reduce_shape(dag[node].type) if is_reduction else None
        anchor = root if op.kind is Kind.ANCHOR else None
        return FusionGroup((root,), root, tuple(reads), count, shape, anchor, site.context)

    @property
    def sources(self) -> list[int]:
        """The nodes that it loads."""
        return sorted({read.source for read in self.reads}.difference(self.members))

    @property
    def is_map(self) -> bool:
        return self.reduce_shape is None and self.anchor is None

    def is_epilogue_of(self, owner: FusionGroup) -> bool:
        """Whether it is a map over the same elements as `owner`."""
        return self.is_map and self.elements == owner.elements

    def joined(self, other: FusionGroup, owner: FusionGroup, dag: Dag) -> FusionGroup | None:
        """Return both groups in the loop of `owner`, if they read each other only in step."""
        pins = {self.pin, other.pin} - {None}
        if len(pins) > 1:
            return None
        for reader, writer in ((self, other), (other, self)):
            for read in reader.reads:
                if read.source in writer.members and not (
                    read.is_of_same_element(dag) or read.is_of_own_row(dag, owner.reduce_shape)
                ):
                    return None
        members = tuple(sorted(self.members + other.members))
        pin = pins.pop() if pins else None
        both = replace(owner, members=members, reads=self.reads + other.reads, pin=pin)
        is_small = len(members) <= _MOST_MEMBERS and len(both.sources) <= _MOST_SOURCES
        return both if is_small else None
