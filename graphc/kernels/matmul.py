"""Matrix products on the ordinary arithmetic units, for any shape, type and card."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.ir import dtypes
from graphc.kernels.buffers import Buffers
from graphc.kernels.layout import THREADS, dividing
from graphc.kernels.product import VECTOR, ProductLayout, loader_of, operands_of
from graphc.passes.operands import Strided, find_lines
from graphc.passes.part import Part
from graphc.passes.tiles import FmaTile, Product

_LONGEST_RUN = 1024  # of one running float32 sum, whose relative error is then about 6e-7


@dataclass(frozen=True)
class MatmulLayout(ProductLayout[FmaTile]):
    template = "matmul.cu.j2"
    is_plain: bool  # both operands are loaded as whole vectors, at addresses that are cheap to find

    @staticmethod
    def of(part: Part, tile: FmaTile) -> MatmulLayout:
        found = (find_lines(part.dag, node, slot) for slot, node in enumerate(operands_of(part)))
        is_plain = all(each and isinstance(each[1], Strided) for each in found)
        product = Product.of(part)
        is_whole = not any(size % VECTOR for size in (product.m, product.k, product.n))
        return MatmulLayout(product, tile, is_plain and is_whole and product.dtype.itemsize <= 4)

    @property
    def resident_blocks(self) -> int:
        """Two hide each other's barriers, but leave a thread only 128 registers."""
        return 2 if self.is_plain else 1

    @property
    def steps_in_a_run(self) -> int:
        """So many steps are summed on their own, and then added to the total."""
        is_blocked = self.product.dtype == dtypes.FLOAT32
        return _LONGEST_RUN * self.tile.slices // self.depth if is_blocked else self.steps

    @property
    def has_local_totals(self) -> bool:
        """Whether the registers lack room for the totals beside the sums."""
        return self.tile.thread_rows * self.tile.thread_columns > 16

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
