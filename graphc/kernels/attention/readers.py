"""The functions through which attention's kernels read their operands."""

from __future__ import annotations

from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import VectorLoop, reader_of, vector_index
from graphc.fusion.fusion import Fusion
from graphc.ir.index import Index, flatten
from graphc.kernels.config import dividing

ARRAY_AXES = "batch", "head", "time", "at"
SCORE_AXES = "batch", "head", "query", "key"


def operand_reader(
    fusion: Fusion, buffers: Buffers, node: int, names: tuple[str, ...], widest: int = 1
) -> VectorLoop:
    """Read a vector along the node's last axis, at a position that has these names."""
    extents = fusion.dag[node].type.extents
    width = dividing(widest, extents[-1])
    position = (
        *map(Index.variable, names, extents[:-1]),
        vector_index(names[-1], extents[-1], width),
    )
    return reader_of(fusion, buffers, node, flatten(position, extents), width, *names)
