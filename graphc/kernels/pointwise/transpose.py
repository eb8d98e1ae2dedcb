"""Maps that read across the order in which they write."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import FusionTracer, Writer, vector_index
from graphc.fusion.fusion import Fusion
from graphc.ir.index import Digit, Index
from graphc.kernels import staged_stores as staged
from graphc.kernels.config import THREADS, KernelConfig, ceil_div, dividing, widest_vector
from graphc.kernels.pointwise.config import map_loop

_LEAST_EXTENT = 16
_LEAST_STAGED_COLUMNS = 32
_STAGED_VECTORS = 4  # of each thread


def choose_transpose(fusion: Fusion) -> KernelConfig | None:
    """Return a config if the map reads a large array across its own order."""
    elements, widest = fusion.group.elements, widest_vector(fusion)
    for columns, rows, itemsize in _crossings(fusion):
        is_plain = columns % widest == 0 and rows >= _LEAST_EXTENT
        if not is_plain and (config := StagedTransposeConfig.choose(fusion, columns, rows)):
            return config
        if min(columns, rows) >= _LEAST_EXTENT:
            width = dividing(widest, columns)
            warp_rows = 4 if width == 1 else 16 if itemsize < 4 else 8
            return TransposeConfig(elements // columns, columns, width, warp_rows)
    return None


def _crossings(fusion: Fusion) -> Iterator[tuple[int, int, int]]:
    """Yield the columns and rows of each matrix that is read by columns, and its element size."""
    elements = fusion.group.elements
    for read in fusion.group.reads:
        type_ = fusion.dag[read.source].type
        for atom, scale in read.offset.terms if read.offset and 4 * type_.count > elements else ():
            is_across = isinstance(atom, Digit) and abs(scale) == 1 and atom.base == read.element
            if isinstance(atom, Digit) and is_across and elements % atom.divisor == 0:
                yield atom.divisor, atom.high + 1, type_.dtype.itemsize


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


@dataclass(frozen=True)
class StagedTransposeConfig(KernelConfig):
    """For odd rows, or a few: it computes in the order of the reads, and stages its stores."""

    template, header = "pointwise/staged_transpose.cu.j2", staged.HEADER
    rows: int
    columns: int
    width: int  # of the stores
    tile_rows: int
    steps: int
    staged_bytes: int = 0

    @staticmethod
    def choose(fusion: Fusion, columns: int, adjacent: int) -> StagedTransposeConfig | None:
        """So many rows are `adjacent` in what is read."""
        # An array that is read in the result's order would then be read across its own.
        is_mixed = bool(fusion.read_in_step)
        if is_mixed or columns < _LEAST_STAGED_COLUMNS or not staged.may_stage(fusion):
            return None
        width = widest_vector(fusion)
        tile_rows = adjacent if adjacent <= 8 * width else 8 * width
        steps = min(_STAGED_VECTORS * width, ceil_div(columns, THREADS // tile_rows))
        config = StagedTransposeConfig(
            fusion.group.elements // columns, columns, width, tile_rows, steps
        )
        nbytes = staged.staged_bytes(fusion, fusion.writes, config.tile_elements)
        return replace(config, staged_bytes=nbytes) if nbytes <= staged.MOST_BYTES else None

    @property
    def columns_at_once(self) -> int:
        return THREADS // self.tile_rows

    @property
    def tile_columns(self) -> int:
        return self.columns_at_once * self.steps

    @property
    def unrolling(self) -> int:
        return min(self.steps, 16)

    @property
    def pitch(self) -> int:
        """Of the rows in shared memory, each of which is then aligned as it is in the result."""
        return self.tile_columns + 1 + (self.columns - self.tile_columns - 1) % self.width

    @property
    def tile_elements(self) -> int:
        return self.tile_rows * self.pitch + self.width

    @property
    def shared_bytes(self) -> int:
        return self.staged_bytes

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.columns, self.tile_columns)

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, self.tile_rows) * self.tiles_across

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        tracer, row = FusionTracer(fusion), Index.variable("row", self.rows)
        tracer.define_maps(
            fusion.group.members, row * self.columns + Index.variable("at", self.columns)
        )
        values = [tracer.to_store[node] for node in fusion.writes]
        loop = Writer(fusion, tracer, buffers, values).vector_loop(1, "at")
        copies = staged.staged_stores(fusion, buffers, fusion.writes, self.tile_elements)
        for (node, copy), value in zip(copies.items(), values, strict=True):
            loop.store(node, Index.variable("slot", self.tile_elements), value, copy.name)
        return {"vectors": loop, "staged": list(copies.values())}

    def __str__(self) -> str:
        return f"transposing map of {self.rows} x {self.columns}, through shared memory"
