"""The primitives, one family a module, each beside the functions that build with it."""

from graphc.ops import (
    builder,
    collective,
    creation,
    elementwise,
    indexing,
    linalg,
    movement,
    passing,
    random,
    reduce,
    slicing,
    subscript,
)

__all__ = [
    "builder",
    "collective",
    "creation",
    "elementwise",
    "indexing",
    "linalg",
    "movement",
    "passing",
    "random",
    "reduce",
    "slicing",
    "subscript",
]
