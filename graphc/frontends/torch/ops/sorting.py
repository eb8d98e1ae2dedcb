"""Sorting and searching. To PyTorch, NaN is the largest number."""

from __future__ import annotations

import math
from typing import Any

from graphc.autodiff.vmap import vmap
from graphc.errors import Error
from graphc.frontends.axes import positions
from graphc.frontends.torch.ops.shapes import at_least_1d
from graphc.frontends.torch.table import AtenCall, translates
from graphc.ir.types import as_axis
from graphc.ops import promotion, reduce, slicing
from graphc.ops.core import Value
from graphc.ops.elementwise import maximum
from graphc.ops.indexing import take_along_axis, take_along_checked
from graphc.ops.passing import where
from graphc.ops.running import prefix_scan
from graphc.ops.searching import searchsorted
from graphc.ops.sorting import argsort, sort, top_k


@translates("sort.default sort.stable")
def sorted_with_indices(
    x: Value, dim: int, descending: bool, *, call: AtenCall, stable: Any = None
) -> list[Value]:
    x = at_least_1d(x)
    if not descending:
        return [each(x, dim).reshape(call.shape) for each in (sort, argsort)]
    # Ours would put NaN last. The first reversal keeps equal elements in their order.
    back = slicing.flip(x, dim)
    results = sort(back, dim), x.shape[dim] - 1 - argsort(back, dim)
    return [slicing.flip(each, dim).reshape(call.shape) for each in results]


@translates("topk")
def topk(x: Value, k: Any, axis: int, largest: bool, _: bool, *, call: AtenCall) -> list[Value]:
    return [each.reshape(call.shape) for each in top_k(at_least_1d(x), k, axis, largest=largest)]


def _at_rank(x: Value, rank: Any, axis: int, call: AtenCall) -> list[Value]:
    """Return the element of each line that sorting would put at `rank`, and its index."""
    rank = promotion.as_value(rank, x).astype("int64")
    rank = rank if rank.ndim else rank.reshape([1] * x.ndim)
    index = take_along_checked(argsort(x, axis), rank, axis := as_axis(axis, x.ndim))
    return [each.reshape(call.shape) for each in (take_along_checked(x, index, axis), index)]


@translates("kthvalue")
def kth_value(x: Value, k: Any, axis: int, _: bool, *, call: AtenCall) -> list[Value]:
    return _at_rank(at_least_1d(x), k - 1, axis, call)


def _median(name: str, skips_nans: bool) -> None:
    @translates(f"{name}.dim")
    def along(x: Value, axis: int, _: bool, *, call: AtenCall) -> list[Value]:
        x = at_least_1d(x)
        numbers = reduce.sum(x == x, axis, keepdims=True)
        middle = maximum(numbers - 1, 0) // 2
        rank = middle if skips_nans else where(numbers < x.shape[axis], numbers, middle)
        return _at_rank(x, rank, axis, call)

    @translates(f"{name}.default")
    def of_all(x: Value, *, call: AtenCall) -> Value:
        if x.size == 0:
            return call.operand(math.nan, x.dtype)
        return along(x.reshape(x.size), 0, False, call=call)[0]


_median("median", skips_nans=False)
_median("nanmedian", skips_nans=True)


@translates("mode")
def mode(x: Value, axis: int, _: bool, *, call: AtenCall) -> list[Value]:
    """Of the most frequent numbers the smallest, at its last index."""
    axis = as_axis(axis, (x := at_least_1d(x)).ndim)
    ordered, rank = sort(x, axis), positions(x, axis)
    first = prefix_scan(maximum, 0, where(ordered != slicing.roll(ordered, 1, axis), rank, 0), axis)
    return _at_rank(x, reduce.argmax(rank - first, axis, keepdims=True), axis, call)


@translates("searchsorted")
def search(
    table: Value, keys: Any, *, out_int32: bool, right: bool, side: str | None, sorter: Any
) -> Value:
    def search_one(line: Value, own: Any) -> Value:
        return searchsorted(line, own, side=side or ("right" if right else "left"))

    table = table if sorter is None else take_along_axis(table, sorter)
    if table.ndim == 1:
        return search_one(table, keys)
    if not isinstance(keys, Value):
        raise Error("several sorted sequences need a tensor of values")
    lines = math.prod(table.shape[:-1])
    flat = (each.reshape(lines, each.shape[-1]) for each in (table, keys))
    return vmap(search_one)(*flat).reshape(keys.shape)


@translates("bucketize")
def bucketize(keys: Any, table: Value, *, out_int32: bool, right: bool) -> Value:
    return searchsorted(table, keys, side="right" if right else "left")
