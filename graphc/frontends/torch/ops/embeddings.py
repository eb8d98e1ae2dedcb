"""Embeddings, and bags of them."""

from __future__ import annotations

from typing import Any

from graphc.errors import Error
from graphc.frontends.torch.table import AtenCall, translates
from graphc.ir.dims import Size
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.elementwise import maximum
from graphc.ops.indexing import checked_index, scatter_checked, take_checked
from graphc.ops.passing import stop_gradient, where
from graphc.ops.reduce import wide_float
from graphc.ops.searching import searchsorted

_MEAN, _MAX = 1, 2  # of a bag's modes


@translates("embedding")
def embedding(
    table: Value, ids: Value, padding: int, by_frequency: bool, _: bool, *, call: AtenCall
) -> Value:
    rows = take_checked(table, checked_index(ids, table.shape[0], wraps=False), 0)
    if not call.options.differentiates:
        return rows
    if by_frequency:
        raise Error("graphc does not scale gradients by the frequency of the ids")
    return rows if padding < 0 else where((ids == padding)[..., None], stop_gradient(rows), rows)


@translates("embedding_dense_backward")
def embedding_backward(
    grad: Value, ids: Value, count: Size, padding: int, by_frequency: bool, *, call: AtenCall
) -> Value:
    checked = checked_index(ids, count, wraps=False)
    if by_frequency:
        counts = scatter_checked(call.graph.zeros(count), checked, 1, 0, adds=True)
        grad = grad / take_checked(counts, checked, 0)[..., None]
    grad = where((ids == padding)[..., None], 0, grad) if padding >= 0 else grad
    return scatter_checked(call.graph.zeros(call.shape, call.dtype), checked, grad, 0, adds=True)


def _check_bags(mode: int, by_frequency: bool, is_sparse: bool = False) -> None:
    if mode == _MAX or by_frequency or is_sparse:
        raise Error("graphc's bags have sums and means, with dense gradients that are not scaled")


def _bags(ids: Value, starts: Value, count: Size, padding: int) -> tuple[Value, Value, Value]:
    """Return each id's bag, whether the id counts, and the size of each bag."""
    bags = searchsorted(starts, ids.graph.arange(ids.size), side="right") - 1
    counts = (bags >= 0) & (bags < count) & (ids != padding)
    bags = where(counts, bags, 0)
    return (
        bags,
        counts,
        scatter_checked(ids.graph.zeros(count, "int64"), bags, counts, 0, adds=True),
    )


@translates("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(table: Value, ids: Value, starts: Value, *options: Any, call: AtenCall) -> Any:
    by_frequency, mode, is_sparse, weights, _, padding = options
    _check_bags(mode, by_frequency, is_sparse and not call.options.differentiates)
    bags, counts, sizes = _bags(ids, starts, call.shape[0], padding)
    rows = wide_float(embedding(table, ids, -1, False, False, call=call))
    rows = where(counts[:, None], rows if weights is None else rows * weights[:, None], 0)
    sums = scatter_checked(call.graph.zeros(call.shape, rows.dtype), bags, rows, 0, adds=True)
    # Only the backward ops read the other results, and ours compute what they need again.
    return sums / maximum(sizes, 1)[:, None] if mode == _MEAN else sums, None, None, None


@translates("_embedding_bag_backward")
def embedding_bag_backward(
    grad: Value, ids: Value, starts: Value, *rest: Any, call: AtenCall
) -> Value:
    count, by_frequency, mode, _, weights, padding = rest[3:]
    _check_bags(mode, by_frequency)
    bags, counts, sizes = _bags(ids, starts, grad.shape[0], padding)
    rows = take_checked(grad / maximum(sizes, 1)[:, None] if mode == _MEAN else grad, bags, 0)
    rows = where(counts[:, None], rows if weights is None else rows * weights[:, None], 0)
    return embedding_backward(rows, ids, count, -1, False, call=call)


@translates("_embedding_bag_per_sample_weights_backward")
def bag_weights_backward(
    grad: Value, table: Value, ids: Value, starts: Value, *rest: Any, call: AtenCall
) -> Value:
    bags, counts, _ = _bags(ids, starts, grad.shape[0], rest[-1])
    rows = embedding(table, ids, -1, False, False, call=call)
    return where(counts, reduce.sum(wide_float(rows) * take_checked(grad, bags, 0), 1), 0)
