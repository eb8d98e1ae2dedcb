"""A group of roots that one loop can compute, and the rule for when two groups are one."""

from __future__ import annotations

from collections.abc import Container, Hashable
from dataclasses import dataclass, replace

from graphc.autodiff.remat import RematBarrier
from graphc.ir.dag import Dag
from graphc.ir.index import Index
from graphc.ir.op import Kind
from graphc.ir.scalar import loads_in
from graphc.ir.trace import Tracer
from graphc.kernels.gemm.ops import Gemm
from graphc.ops.attention import Attention
from graphc.ops.reduce import Reduce, ReduceShape
from graphc.ops.scatter_rows import GatherRows, ScatterRows, SegmentSum

# Beyond these a kernel gains little, and registers and compile time suffer.
_MOST_MEMBERS = 32
_MOST_SOURCES = 64
_MOST_PRODUCTS = 8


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

    def is_of_own_line(self, dag: Dag, lines: ReduceShape | None) -> bool:
        count = dag[self.source].type.count
        if lines is None or (count, self.visits) != (lines.count, lines.elements):
            return False
        outer = self.element // (lines.length * lines.inner)
        return self.offset == outer * lines.inner + self.element % lines.inner


@dataclass(frozen=True)
class FusionGroup:
    """A map over `elements`; or reductions of `lines`, with maps; or an anchor and its epilogue.

    Every member has either all the elements, or one for each line. All visit them in row-major
    order, so a member can take another's value from a register.
    """

    members: tuple[int, ...]
    reads: tuple[Read, ...]
    elements: int
    lines: ReduceShape | None = None
    anchor: int | None = None
    pin: str | int | None = None

    @staticmethod
    def of(dag: Dag, root: int, stored: Container[int]) -> FusionGroup:
        op, operands = dag[root].op, dag.operands(root)
        node = (
            operands[-1] if isinstance(op, Reduce | ScatterRows) else root
        )  # whose elements it visits
        visited, reads = dag[node].type, []
        if op.kind is not Kind.ANCHOR or node != root:
            tracer, element = Tracer(dag, stored), Index.variable("element", visited.count)
            value = (tracer.compute_at if node == root else tracer.read_at)(node, element)
            reads = [Read(load.node, visited.count, load.offset) for load in loads_in(value)]
        repeated = (x for x in dag.back_to(stored, operands) if isinstance(dag[x].op, RematBarrier))
        apart = dag.back_to(stored, repeated)
        reads = [replace(x, offset=None) if x.source in apart else x for x in reads]
        loaded = {read.source for read in reads}
        others = [node for node in dag.back_to(stored, operands) if node not in loaded]
        others += dag.back_to(stored, operands[:-1]) if isinstance(op, ScatterRows) else ()
        reads += [Read(node, 0, None) for node in others if node in stored]
        lines = op.lines(visited) if isinstance(op, Reduce) else None
        anchor = root if op.kind is Kind.ANCHOR else None
        return FusionGroup(
            (root,), tuple(reads), visited.count, lines, anchor, dag[root].site.context
        )

    @property
    def sources(self) -> list[int]:
        """The nodes that it loads."""
        return sorted({read.source for read in self.reads}.difference(self.members))

    @property
    def is_map(self) -> bool:
        return self.lines is None and self.anchor is None

    def joined(self, other: FusionGroup, dag: Dag) -> FusionGroup | None:
        """Both groups as one, if one loop fits both and they read each other only in step."""
        host, guest = (other, self) if self.is_map else (self, other)
        return self._united(other, host, dag) if host._admits(guest, dag) else None

    def with_put(self, put: FusionGroup, dag: Dag, stored: Container[int]) -> FusionGroup | None:
        """Also writing its rows to a table, of which it reads those very rows alone."""
        (node,) = put.members
        table, ids, live, _ = dag.operands(node)
        host = put if self.is_map else self
        kin = [n for n in self.members if isinstance(dag[n].op, SegmentSum | ScatterRows)]
        if host.anchor not in (node, *kin) or self.elements != put.elements:
            return None
        if any(rows_of(dag, each) != rows_of(dag, node) for each in kin):
            return None
        if any(
            dag.operands(n)[1:3] != [ids, live] for n in kin if isinstance(dag[n].op, ScatterRows)
        ):
            return None
        state = set(dag.back_to(stored, [table]))
        operands = (x for member in self.members for x in dag.operands(member))
        computed = (n for n in dag.back_to(stored, operands) if n not in stored and n not in state)
        for each in (*self.members, *computed):
            is_own = isinstance(dag[each].op, GatherRows) and dag.operands(each) == [table, ids]
            if not is_own and state.intersection(dag.operands(each)):
                return None
        return self._united(put, host, dag)

    def _united(self, other: FusionGroup, host: FusionGroup, dag: Dag) -> FusionGroup | None:
        pins = {self.pin, other.pin} - {None}
        if len(pins) > 1:
            return None
        for reader, writer in ((self, other), (other, self)):
            for read in reader.reads:
                if read.source in writer.members and not (
                    read.is_of_same_element(dag) or read.is_of_own_line(dag, host.lines)
                ):
                    return None
        members = tuple(sorted(self.members + other.members))
        pin = pins.pop() if pins else None
        both = replace(host, members=members, reads=self.reads + other.reads, pin=pin)
        return (
            both if len(members) <= _MOST_MEMBERS and len(both.sources) <= _MOST_SOURCES else None
        )

    def _admits(self, guest: FusionGroup, dag: Dag) -> bool:
        if self.anchor is not None and guest.anchor is not None:
            if kin := kinship(dag, self.anchor):
                return kin == kinship(dag, guest.anchor)
            products = [
                dag[n] for n in self.members + guest.members if dag[n].op.kind is Kind.ANCHOR
            ]
            return len(products) <= _MOST_PRODUCTS and all(
                isinstance(x.op, Gemm) and x.op.is_staged and x.type == products[0].type
                for x in products
            )
        if not guest.is_map:
            return self.lines is not None and self.lines == guest.lines
        if self.lines is not None:
            return guest.elements in (self.lines.elements, self.lines.count)
        takes_maps = self.anchor is None or dag[self.anchor].op.takes_epilogue
        return takes_maps and guest.elements == self.elements


def kinship(dag: Dag, node: int) -> Hashable:
    """Equal for the nodes that are several results of one kernel. None for any other."""
    if not isinstance(op := dag[node].op, Attention):
        return None
    return op.siblings, op.scale, op.is_causal, dag[node].site.context, *dag.operands(node)


def rows_of(dag: Dag, node: int) -> ReduceShape:
    """The rows that an op on sorted ids works on, with the ids along the lines."""
    op = dag[node].op
    assert isinstance(op, SegmentSum | ScatterRows)
    rows = dag.operands(node)[-1] if isinstance(op, ScatterRows) else node
    return ReduceShape.along(dag[rows].type, op.axis, op.axis)
