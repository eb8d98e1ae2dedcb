"""Small products on tensor cores, whose warps load their operands straight into registers."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from graphc.kernels import spelling
from graphc.kernels.buffers import Buffers
from graphc.kernels.layout import THREADS, WARP, dividing
from graphc.kernels.product import Loader, ProductLayout, loader_of, overlap_of, sums_name
from graphc.passes.part import Part
from graphc.passes.tiles import DirectTile, Product

_MOST_WORDS = 208  # of a thread's registers, for operands and sums


@dataclass(frozen=True)
class Operand:
    side: str
    name: str
    loader: Loader
    depth: int
    steps: int | None  # if a warp fetches all of them at once, into `patches`
    patches: str
    is_held: bool


@dataclass(frozen=True)
class DirectLayout(ProductLayout[DirectTile]):
    """The part may have several products of one shape, such as the gates of a recurrent cell."""

    template, header = "direct_product.cu.j2", "direct_product.cuh"
    products: tuple[Product, ...]

    @staticmethod
    def of(part: Part, tile: DirectTile) -> DirectLayout:
        products = tuple(Product.of(part, node) for node in part.products)
        return DirectLayout(products[0], tile, products)

    @property
    def resident_blocks(self) -> int:
        return 1

    @property
    def shared_bytes(self) -> int:
        return len(self.products) * self.tile.sums_bytes

    def code(self, part: Part, buffers: Buffers) -> dict[str, Any]:
        operands: dict[tuple[int, int], Operand] = {}
        pairs = []
        for node, product in zip(part.products, self.products, strict=True):
            keys = list(enumerate(part.dag.operands(node)))
            for key in keys:
                if key not in operands:
                    operands[key] = self._operand(part, buffers, product, *key, len(operands))
            pairs.append([operands[key] for key in keys])
        elements = self.tile.rows * self.tile.columns
        width = dividing(min(max(elements // THREADS, 1), 4), self.product.n)
        is_once = elements <= THREADS * width
        return {
            "operands": list(operands.values()),
            "pairs": pairs,
            "sums": list(map(sums_name, range(len(pairs)))),
            "epilogue": self.epilogue(part, buffers, width, is_once),
            "is_once": is_once,
            "overlap": overlap_of(part, width, most=8),
        }

    @property
    def fetches_whole(self) -> bool:
        """Whether k is so short that a warp can have all of its operands in registers."""
        tile = self.tile
        a, b = (
            [tile.steps(x) * tile.patch_words(x, slot) for x in self.products] for slot in (0, 1)
        )
        sums = 3 * tile.warp_rows * tile.warp_columns // WARP
        return self.product.pieces == 1 and max(a) + sum(b) + sums <= _MOST_WORDS

    def _operand(
        self, part: Part, buffers: Buffers, product: Product, slot: int, node: int, number: int
    ) -> Operand:
        side, lines = "ab"[slot], self.tile.patch_lines[slot]
        name = f"{side}{number if number > 1 else ''}"
        steps = self.tile.steps(product) if self.fetches_whole else None
        held, registers = None, buffers.registers
        if steps and registers and is_fixed(part, node, registers.fixed):
            type_ = f"gc::Patch<{spelling.storage_type(product.dtype)}, {lines}>"
            held = registers.claim(type_, name, 4 * self.tile.patch_words(product, slot), (steps,))
        loader = loader_of(part, buffers, node, slot, product.pieces, widest_across=lines)
        return Operand(side, name, loader, product.k, steps, held or f"of_{name}", bool(held))

    def __str__(self) -> str:
        others = len(self.products) - 1
        return super().__str__() + f", and {others} more beside it" * bool(others)


def is_fixed(part: Part, operand: int, fixed: Container[int]) -> bool:
    sources = set(part.reads).intersection(part.dag.back_to(part.reads, [operand]))
    return all(source in fixed for source in sources)
