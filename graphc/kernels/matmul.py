"""Matrix products on the ordinary arithmetic units, for any shape, type and card."""

from __future__ import annotations

from typing import Any

from graphc.ir import dtypes
from graphc.kernels.buffers import Buffers
from graphc.kernels.layout import THREADS, dividing
from graphc.kernels.product import VECTOR, ProductLayout, loader_of, operands_of
from graphc.passes.part import Part
from graphc.passes.tiles import FmaTile


class MatmulLayout(ProductLayout[FmaTile]):
    template = "matmul.cu.j2"

    @property
    def resident_blocks(self) -> int:
        return 2 if self.tile.thread_rows * self.tile.thread_columns <= 32 else 1

    @property
    def shared_bytes(self) -> int:
        """Two stages of both panels; later, four rows of every thread's sums."""
        tile = self.tile
        panels = 2 * self.depth * (tile.rows + tile.columns + 2 * VECTOR)
        sums = THREADS * VECTOR * tile.thread_columns
        return max(panels, sums) * dtypes.widened(self.product.dtype).itemsize

    def code(self, part: Part, buffers: Buffers) -> dict[str, Any]:
        a, b = operands_of(part)
        return {
            "a": loader_of(part, buffers, a, 0, self.product.pieces),
            "b": loader_of(part, buffers, b, 1, self.product.pieces),
            "epilogue": self.epilogue(part, buffers, dividing(VECTOR, self.product.n)),
        }
