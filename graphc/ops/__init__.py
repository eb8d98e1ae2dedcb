"""The primitives, one family a module, each beside the functions that build with it."""

# These fill the vocabulary, in which the operators and methods of `core` find their functions.
from graphc.ops import (  # noqa: F401
    branching,
    collective,
    creation,
    einsum,
    elementwise,
    gamma,
    grids,
    indexing,
    linalg,
    movement,
    params,
    passing,
    printing,
    quantization,
    random,
    reduce,
    running,
    searching,
    slicing,
    streaming,
    subscript,
)
