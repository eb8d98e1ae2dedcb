"""The translations, one family a module. Importing them fills the table."""

from graphc.frontends.torch.ops import (  # noqa: F401
    arithmetic,
    attention,
    creation,
    embeddings,
    indexing,
    linalg,
    losses,
    normalization,
    random,
    recurrent,
    reductions,
    shapes,
    sliding,
    sorting,
    special,
    strides,
)
