"""Gathers and scatters. An index out of range is an error when the program runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.errors import Error
from graphc.frontends.axes import along_axis, positions
from graphc.frontends.torch.ops.shapes import at_least_1d
from graphc.frontends.torch.table import AtenCall, translates
from graphc.ir import dtypes
from graphc.ir.dims import Size
from graphc.ir.types import as_axis, with_axis
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.elementwise import maximum, minimum
from graphc.ops.indexing import checked_index, flat_index, scatter_checked, take, take_checked
from graphc.ops.movement import broadcast_to
from graphc.ops.passing import where
from graphc.ops.scatter_reduce import scattered

_MASKS = dtypes.BOOL, dtypes.UINT8
_REDUCTIONS = {
    **dict.fromkeys(("sum", "add", "mean"), "add"),
    **dict.fromkeys(("prod", "multiply"), "multiply"),
    "amax": "maximum",
    "amin": "minimum",
}


def _key(indices: Sequence[Value | None]) -> tuple[Any, ...]:
    if any(x is not None and x.dtype in _MASKS for x in indices):
        raise Error("the number of elements that a mask selects depends on the data")
    return tuple(slice(None) if x is None else x for x in indices)


@translates("index.Tensor _unsafe_index.Tensor")
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    return x[_key(indices)]


@translates("index_put _unsafe_index_put")
def index_put(x: Value, indices: Sequence[Value | None], new: Value, adds: bool) -> Value:
    *whole, mask = indices
    is_lone = mask is not None and mask.dtype in _MASKS and all(each is None for each in whole)
    if mask is not None and is_lone and new.size == 1:
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - len(whole) - mask.ndim))
        return where(mask, x + new.reshape(()) if adds else new.reshape(()), x)
    part = x.at[_key(indices)]
    return part.add(new) if adds else part.set(new)


@translates("index_select")
def index_select(x: Value, axis: int, indices: Value, *, call: AtenCall) -> Value:
    axis = as_axis(axis, (x := at_least_1d(x)).ndim)
    checked = checked_index(indices, x.shape[axis], wraps=False)
    return take_checked(x, checked, axis).reshape(call.shape)


translates("take")(lambda x, indices: take(x, indices))


@translates("put")
def put(x: Value, indices: Value, new: Value, adds: bool) -> Value:
    checked = checked_index(indices.reshape(indices.size), x.size)
    return scatter_checked(x.reshape(x.size), checked, new.reshape(new.size), 0, adds).reshape(
        x.shape
    )


def _offsets(x: Value, axis: int, indices: Value) -> Value:
    """Return the offsets in x that indices name along an axis. Their other axes may be shorter."""
    axis = as_axis(axis, x.ndim)
    own = checked_index(indices, x.shape[axis], wraps=False)
    position = [own if n == axis else positions(indices, n) for n in range(x.ndim)]
    return broadcast_to(flat_index(position, x.shape), indices.shape)


@translates("gather.default")
def gather(x: Value, axis: int, indices: Value, *, sparse_grad: bool) -> Value | None:
    if indices.size == 0:
        return None
    offsets = _offsets(at_least_1d(x), axis, at_least_1d(indices))
    return take_checked(x.reshape(x.size), offsets, 0).reshape(indices.shape)


def _reduced_into(
    x: Value, indices: Value, new: Any, axis: int, reduction: str | None, include_self: bool
) -> Value:
    function, start = _REDUCTIONS.get(reduction or ""), x
    if function and not include_self:
        low, high = dtypes.extremes(x.dtype)
        identity = {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[function]
        start = scatter_checked(x, indices, identity, axis, adds=False)
    result = scattered(start, indices, new, axis, function)
    if reduction != "mean":
        return result
    own = x.graph.full(x.shape[axis], int(include_self))
    counts = along_axis(maximum(scatter_checked(own, indices, 1, 0, adds=True), 1), axis, x)
    return result / counts if x.dtype in dtypes.FLOATS else result // counts


@translates("scatter scatter_reduce.two")
def scatter(
    x: Value,
    axis: int,
    indices: Value,
    new: Any,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    if indices.size == 0:
        return x
    offsets = _offsets(at_least_1d(x), axis, at_least_1d(indices))
    if isinstance(new, Value):
        new = at_least_1d(new)[tuple(map(slice, offsets.shape))]
    return _reduced_into(x.reshape(x.size), offsets, new, 0, reduce, include_self).reshape(x.shape)


translates("scatter_add")(lambda x, axis, indices, new: scatter(x, axis, indices, new, "sum"))


@translates("index_reduce index_copy")
def index_reduce(
    x: Value,
    axis: int,
    indices: Value,
    new: Value,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    axis = as_axis(axis, (whole := at_least_1d(x)).ndim)
    checked = checked_index(at_least_1d(indices), whole.shape[axis], wraps=False)
    new = new.reshape(with_axis(whole.shape, axis, indices.size))
    return _reduced_into(whole, checked, new, axis, reduce, include_self).reshape(x.shape)


@translates("index_add")
def index_add(x: Value, axis: int, indices: Value, new: Value, *, alpha: Any) -> Value:
    return index_reduce(x, axis, indices, new if alpha == 1 else new * alpha, "sum")


def _ranks(mask: Value) -> Value:
    """Count, for each element of a flat mask, the true ones before it."""
    return reduce.cumulative_sum(mask) - mask.astype(dtypes.INT64)


@translates("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value, *, call: AtenCall) -> Value:
    flat = broadcast_to(mask, call.shape).reshape(-1)
    if 0 in (source.size, flat.size):
        return broadcast_to(x, call.shape)
    return where(mask, take(source, where(flat, _ranks(flat), 0)).reshape(call.shape), x)


@translates("masked_scatter_backward")
def masked_scatter_backward(grad: Value, mask: Value, shape: Sequence[Size]) -> Value:
    flat, zeros = (
        broadcast_to(mask, grad.shape).reshape(grad.size),
        grad.graph.zeros(shape, grad.dtype),
    )
    places, taken = minimum(_ranks(flat), zeros.size - 1), where(flat, grad.reshape(grad.size), 0)
    return scatter_checked(zeros.reshape(zeros.size), places, taken, 0, adds=True).reshape(shape)
