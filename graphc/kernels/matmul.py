"""Matrix products on the ordinary arithmetic units, for any shape, type and card."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphc.ir import dtypes
from graphc.ir.index import Index, unflatten
from graphc.ir.scalar import loads_in
from graphc.kernels.layout import THREADS, dividing
from graphc.kernels.product import ProductLayout, operands_of
from graphc.kernels.writer import PartTracer, Sweep, Writer, vector_index
from graphc.passes.part import Part
from graphc.passes.tiles import FmaTile

_VECTOR = 4


@dataclass(frozen=True)
class Loader:
    """The code that fetches one vector of an operand, which lies along k or across it."""

    sweep: Sweep
    is_along_k: bool


class MatmulLayout(ProductLayout[FmaTile]):
    template = "matmul.cu.j2"

    @property
    def resident_blocks(self) -> int:
        return 2 if self.tile.thread_rows * self.tile.thread_columns <= 32 else 1

    @property
    def shared_bytes(self) -> int:
        """Two stages of both panels; later, four rows of every thread's sums."""
        tile = self.tile
        panels = 2 * self.depth * (tile.rows + tile.columns + 2 * _VECTOR)
        sums = THREADS * _VECTOR * tile.thread_columns
        return max(panels, sums) * dtypes.widened(self.product.dtype).itemsize

    def code(self, part: Part, buffers: Mapping[int, str]) -> dict[str, Any]:
        a, b = operands_of(part)
        return {
            "a": _loader(part, buffers, a, ("row", "k"), self.product.pieces),
            "b": _loader(part, buffers, b, ("k", "column"), self.product.pieces),
            "epilogue": self.epilogue(part, buffers, dividing(_VECTOR, self.product.n)),
        }


def _loader(
    part: Part, buffers: Mapping[int, str], node: int, names: tuple[str, str], pieces: int
) -> Loader:
    *batch, rows, columns = part.dag[node].type.extents
    leading = unflatten(Index.variable("batch", math.prod(batch) * pieces) // pieces, batch)
    axes = dict(zip(names, (rows, columns), strict=True))

    # Vectors go along whichever axis is contiguous in memory.
    probe = PartTracer(part).read(
        node, (*leading, *(Index.variable(*axis) for axis in axes.items()))
    )
    terms = (term for load in loads_in(probe) for term in load.offset.terms)
    contiguous = {name for atom, scale in terms if abs(scale) == 1 for name in atom.variables}
    along = names[0] if contiguous & set(names) == {names[0]} else names[1]
    width = dividing(_VECTOR, axes[along])

    tracer = PartTracer(part)
    position = (vector_index(name, axes[name], width if name == along else 1) for name in names)
    value = tracer.read(node, (*leading, *position))
    sweep = Writer(part, tracer, buffers, [value]).sweep(width, *names)
    sweep.assign(sweep.element_of("values"), sweep.value(value))
    return Loader(sweep, along == "k")
