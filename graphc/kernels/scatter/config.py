"""The rows that sorted ids name: their segment sums, maps on those, and writes to their tables."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.codegen.buffers import Buffers
from graphc.codegen.spelling import literal
from graphc.codegen.writer import FusionTracer, Writer, reader_of, vector_index
from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.ir.dag import Dag
from graphc.ir.index import Index, Lookup
from graphc.ir.reduce_shape import ReduceShape
from graphc.ir.scalar import Call, Given, Literal
from graphc.kernels.config import THREADS, KernelConfig, ceil_div
from graphc.ops.scatter_rows import ChunkSum, RowSum, ScatterRows, SegmentSum, identity_of


@dataclass(frozen=True)
class ScatterConfig(KernelConfig):
    """A thread for each vector of each entry's row. Entries are the middle axis of `shape`."""

    template, header = "scatter/scatter.cu.j2", "scatter/segment_sum.cuh"

    shape: ReduceShape
    width: int
    segment_sum: SegmentSum | None

    @property
    def is_of_chunks(self) -> bool:
        return isinstance(self.segment_sum, ChunkSum)

    @property
    def tiles(self) -> int:
        return ceil_div(self.shape.elements // self.width, THREADS)

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        buffers = Buffers(buffers)  # no register may stand in for a table that others write to
        dag, tracer = fusion.dag, FusionTracer(fusion)
        writes = [node for node in fusion.anchors if dag[node].op.writes_in_place]
        entry = Index.variable("entry", self.shape.length)
        element = self.shape.offset(self._column, entry)
        for member in (node for node in fusion.group.members if node not in writes):
            if member == fusion.group.anchor:
                tracer.define(member, Given(dag[member].type.dtype, "sums", element, True))
            else:
                tracer.define_maps([member], element)
        stores = [(x, element, tracer.to_store[x]) for x in fusion.writes if x not in writes]
        plain, condition = len(stores), []
        if writes:  # they agree in their ids, and in which of those are live
            table, *ids_live, _ = dag.operands(writes[0])
            extent = dag[table].type.count // self.shape.count
            id_, is_live = (tracer.read_at(node, entry) for node in ids_live)
            is_inside = Call(dtypes.BOOL, "within", (id_, Literal(id_.dtype, extent)))
            condition = [Call(dtypes.BOOL, "&&", (is_live, is_inside))]
            whole = ReduceShape(self.shape.outer, extent, self.shape.inner)
            target = whole.offset(self._column, Index.of(Lookup(id_, extent - 1)))
            stores += [(x, target, tracer.read_at(dag.operands(x)[-1], element)) for x in writes]
        writer = Writer(fusion, tracer, buffers, [*condition, *(value for *_, value in stores)])
        loop = writer.vector_loop(self.width, "column", "entry")
        tests = [loop.value(each).code for each in condition]
        for store in stores:
            loop.store(*store)
        return {"vectors": loop, "plain": plain, "tests": tests, **self._totals(fusion, buffers)}

    @property
    def _column(self) -> Index:
        return vector_index("column", self.shape.count, self.width)

    def _totals(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        if self.segment_sum is None or fusion.group.anchor is None:
            return {}
        keys, *terms = fusion.dag.operands(fusion.group.anchor)
        readers, bounds = {}, buffers[terms.pop()] if isinstance(self.segment_sum, RowSum) else None
        for name, node in zip(("row", "chunk"), terms, strict=False):
            axis = self.segment_sum.axis
            shape = ReduceShape.along(fusion.dag[node].type, axis, axis)
            offset = shape.offset(self._column, Index.variable("at", shape.length))
            readers[name] = reader_of(fusion, buffers, node, offset, self.width, "at")
        count, dtype = fusion.dag[keys].type.count, fusion.dag[terms[0]].type.dtype
        return {
            "keys": buffers[keys],
            "count": count,
            "dtype": dtype,
            "readers": readers,
            "bounds": bounds,
            "identity": literal(identity_of(self.segment_sum.function, dtype), dtype).code,
        }

    def __str__(self) -> str:
        what = "chunk sums" if self.is_of_chunks else "segment sums" if self.segment_sum else "rows"
        return f"{self.shape.length} {what} of {self.shape.count}, {self.width} to a thread"


def rows_of(dag: Dag, node: int) -> ReduceShape:
    """Return the rows that an op on sorted ids works on, with the ids as the middle axis."""
    op = dag[node].op
    assert isinstance(op, SegmentSum | ScatterRows)
    rows = dag.operands(node)[-1] if op.writes_in_place else node
    return ReduceShape.along(dag[rows].type, op.axis, op.axis)
