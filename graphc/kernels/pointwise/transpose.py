"""Maps that read across the order in which they write."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import vector_index
from graphc.fusion.fusion import Fusion
from graphc.ir.index import Digit, Index
from graphc.kernels.config import KernelConfig, ceil_div, dividing, widest_vector
from graphc.kernels.pointwise.config import map_loop

_LEAST_EXTENT = 16


@dataclass(frozen=True)
class TransposeConfig(KernelConfig):
    """Neighbouring rows are adjacent in what is read, and neighbouring columns in what is written.

    So a warp takes a square of both, and all its accesses use whole sectors.
    """

    template = "pointwise/transpose.cu.j2"
    rows: int
    columns: int
    width: int
    warp_rows: int

    @staticmethod
    def choose(fusion: Fusion) -> TransposeConfig | None:
        elements = fusion.group.elements
        for read in fusion.group.reads:
            type_ = fusion.dag[read.source].type
            terms = read.offset.terms if read.offset and 2 * type_.count > elements else ()
            for atom, scale in terms:
                if isinstance(atom, Digit) and abs(scale) == 1 and atom.base == read.element:
                    columns = atom.divisor
                    if min(columns, atom.high + 1) >= _LEAST_EXTENT and elements % columns == 0:
                        width = dividing(widest_vector(fusion), columns)
                        warp_rows = 4 if width == 1 else 16 if type_.dtype.itemsize < 4 else 8
                        return TransposeConfig(elements // columns, columns, width, warp_rows)
        return None

    @property
    def tile_rows(self) -> int:
        return 4 * self.warp_rows

    @property
    def tile_columns(self) -> int:
        return self.threads // self.tile_rows * self.width * self.steps

    @property
    def steps(self) -> int:
        return max(2, 8 // self.width)

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.columns, self.tile_columns)

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, self.tile_rows) * self.tiles_across

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        row = Index.variable("row", self.rows)
        offset = row * self.columns + vector_index("at", self.columns, self.width)
        return {"vectors": map_loop(fusion, buffers, offset, self.width)}

    def __str__(self) -> str:
        return f"transposing map of {self.rows} x {self.columns}"
