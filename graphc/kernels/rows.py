"""The rows that sorted ids name: their totals, maps on those, and writes to their tables."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.ir import dtypes
from graphc.ir.index import Index, Lookup
from graphc.ir.scalar import Call, Given, Literal
from graphc.kernels.buffers import Buffers
from graphc.kernels.layout import THREADS, Layout, ceil_div, dividing, widest_vector
from graphc.kernels.writer import PartTracer, Writer, reader_of, vector_index
from graphc.ops.reduce import Lines
from graphc.ops.rows import ChunkTotals, Put, Totals
from graphc.passes.group import rows_of
from graphc.passes.part import Part


@dataclass(frozen=True)
class RowsLayout(Layout):
    """A thread has one vector of one entry's row. The entries run along the `lines`."""

    template, header = "rows.cu.j2", "rows.cuh"

    lines: Lines
    width: int
    totals: Totals | None

    @staticmethod
    def choose(part: Part, op: Totals | Put) -> RowsLayout:
        assert part.group.anchor is not None
        lines = rows_of(part.dag, part.group.anchor)
        width = dividing(widest_vector(part), lines.inner)
        return RowsLayout(lines, width, op if isinstance(op, Totals) else None)

    @property
    def is_of_chunks(self) -> bool:
        return isinstance(self.totals, ChunkTotals)

    @property
    def tiles(self) -> int:
        return ceil_div(self.lines.elements // self.width, THREADS)

    def code(self, part: Part, buffers: Buffers) -> dict[str, Any]:
        buffers = Buffers(buffers)  # no register may stand in for a table that others write to
        dag, tracer, puts = part.dag, PartTracer(part), part.puts
        entry = Index.variable("entry", self.lines.length)
        element = self.lines.offset(self._line, entry)
        for member in (node for node in part.group.members if node not in puts):
            if member == part.group.anchor:
                tracer.define(member, Given(dag[member].type.dtype, "sums", element, True))
            else:
                tracer.define_maps([member], element)
        stores = [(x, element, tracer.to_store[x]) for x in part.writes if x not in puts]
        plain, condition = len(stores), []
        if puts:  # they agree in their ids, and in which of those are live
            table, *ids_live, _ = dag.operands(puts[0])
            extent = dag[table].type.count // self.lines.count
            id_, is_live = (tracer.read_at(node, entry) for node in ids_live)
            is_inside = Call(dtypes.BOOL, "within", (id_, Literal(id_.dtype, extent)))
            condition = [Call(dtypes.BOOL, "&&", (is_live, is_inside))]
            whole = Lines(self.lines.outer, extent, self.lines.inner)
            target = whole.offset(self._line, Index.of(Lookup(id_, extent - 1)))
            stores += [(x, target, tracer.read_at(dag.operands(x)[-1], element)) for x in puts]
        writer = Writer(part, tracer, buffers, [*condition, *(value for *_, value in stores)])
        sweep = writer.sweep(self.width, "line", "entry")
        tests = [sweep.value(each).code for each in condition]
        for store in stores:
            sweep.store(*store)
        return {"sweep": sweep, "plain": plain, "tests": tests, **self._totals(part, buffers)}

    @property
    def _line(self) -> Index:
        return vector_index("line", self.lines.count, self.width)

    def _totals(self, part: Part, buffers: Buffers) -> dict[str, Any]:
        if self.totals is None or part.group.anchor is None:
            return {}
        keys, *terms = part.dag.operands(part.group.anchor)
        readers = {}
        for name, node in zip(("row", "chunk"), terms, strict=False):
            lines = Lines.along(part.dag[node].type, self.totals.axis, self.totals.axis)
            offset = lines.offset(self._line, Index.variable("at", lines.length))
            readers[name] = reader_of(part, buffers, node, offset, self.width, "at")
        count, dtype = part.dag[keys].type.count, part.dag[terms[0]].type.dtype
        return {"keys": buffers[keys], "count": count, "dtype": dtype, "readers": readers}

    def __str__(self) -> str:
        what = "chunks' totals" if self.is_of_chunks else "merged rows" if self.totals else "rows"
        return f"{self.lines.length} {what} of {self.lines.count}, {self.width} to a thread"
