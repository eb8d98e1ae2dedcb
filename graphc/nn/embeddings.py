"""Embedding tables. An optimizer gets their gradients in sparse form, as ids and rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.initializers import as_initializer, is_initializer
from graphc.ir import dtypes
from graphc.ir.types import as_count, as_integer
from graphc.nn.params import layer_name, layer_param
from graphc.ops import reduce
from graphc.ops.collective import shard
from graphc.ops.core import Value
from graphc.ops.elementwise import maximum
from graphc.ops.indexing import checked_index, take_checked
from graphc.ops.operation import Operand, operation
from graphc.ops.passing import stop_gradient, where
from graphc.ops.promotion import as_value
from graphc.ops.reduce import like_float, wide_float


@operation
def embedding(
    ids: Value,
    num_embeddings: int,
    embedding_dim: int,
    *,
    padding_idx: int | None = None,
    init: Any = "normal",
    dtype: Any = "float32",
    sharded: bool = False,
    name: str | None = None,
) -> Value:
    """Look up each id's row in a trainable table.

    The padding row starts at zero, and gets no gradient. With `sharded`, each of a program's
    contexts holds some of the rows.

    >>> vectors = nn.embedding(graphc.Graph().input("ids", (2,), "int32"), 100, 8, padding_idx=0)
    >>> graphc.compile(vectors, on="cpu")(ids=[0, 42]).numpy().any(axis=1)
    array([False,  True])
    """
    shape = as_count(num_embeddings, "num_embeddings"), as_count(embedding_dim, "embedding_dim")
    if (dtype := dtypes.as_dtype(dtype)) not in dtypes.FLOATS:
        raise Error(f"a table holds floats, not {dtype}")
    padding = _padding_row(padding_idx, shape[0])
    if padding is not None and is_initializer(init):
        init = _with_zero_row(as_initializer(init), padding)
    table = layer_param(
        ids, f"{layer_name(ids, 'embedding', name)}.weight", shape, init, dtype=dtype
    )
    checked = checked_index(ids, shape[0], wraps=False)
    rows = take_checked(shard(table, 0) if sharded else table, checked, 0)
    if padding is None:
        return rows
    return where((checked == padding)[..., None], stop_gradient(rows), rows)


@operation
def embedding_bag(
    ids: Value,
    num_embeddings: int,
    embedding_dim: int,
    *,
    mode: str = "mean",
    padding_idx: int | None = None,
    per_sample_weights: Operand = None,
    init: Any = "normal",
    dtype: Any = "float32",
    sharded: bool = False,
    name: str | None = None,
) -> Value:
    """Look up embeddings, and take their sum or mean over the last axis of `ids`, less padding."""
    if mode not in (modes := ("sum", "mean")):
        raise unknown("mode", mode, modes)
    if ids.ndim == 0:
        raise Error("the ids need an axis along which the bags lie")
    options = {"padding_idx": padding_idx, "init": init, "dtype": dtype, "sharded": sharded}
    rows = embedding(ids, num_embeddings, embedding_dim, name=name, **options)
    terms, count = wide_float(rows), ids.graph.constant(ids.shape[-1])
    if per_sample_weights is not None:
        weights = as_value(per_sample_weights, ids, terms.dtype)
        if mode != "sum" or weights.shape != ids.shape:
            raise Error("per_sample_weights needs mode='sum', and the shape of the ids")
        terms = terms * weights[..., None]
    if (padding := _padding_row(padding_idx, num_embeddings)) is not None:
        is_real = (ids != padding)[..., None]
        terms, count = where(is_real, terms, 0), reduce.sum(is_real, -2)
    total = reduce.sum(terms, -2)
    return like_float(total if mode == "sum" else total / maximum(count, 1), rows)


def _padding_row(index: Any, rows: int) -> int | None:
    if index is not None and not -rows <= as_integer(index, "padding_idx") < rows:
        raise Error(f"padding_idx {index} is outside a table of {rows} rows")
    return None if index is None else int(index) % rows


def _with_zero_row(draw: Any, row: int) -> Any:
    def initial(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        table = np.array(np.broadcast_to(draw(rng, shape), shape))
        table[row] = 0
        return table

    return initial
