"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.errors import Error
from graphc.frontends.axes import along_axis, positions
from graphc.frontends.onnx.folding import folded, size
from graphc.frontends.onnx.masked import MASKED_SCATTER
from graphc.frontends.onnx.table import choice, translates
from graphc.ir import dtypes
from graphc.ir.types import as_axis
from graphc.ops import indexing, movement, reduce, slicing, subscript
from graphc.ops.core import Value
from graphc.ops.passing import where
from graphc.ops.scatter_reduce import scattered

_FUNCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@translates("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    known = folded(indices)
    if isinstance(known, Value) or known.ndim:
        return indexing.take(x, known, axis)
    return x[(*[slice(None)] * as_axis(axis, x.ndim), int(known))]


def _element_offsets(x: Value, indices: Value, axis: int) -> Value:
    """Return the flat offsets into x where each index replaces `axis` of its own position."""
    if indices.ndim != x.ndim:
        raise Error("the indices must have as many dimensions as the data")
    coordinates = [positions(indices, each) for each in range(x.ndim)]
    for each, (have, room) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if each == as_axis(axis, x.ndim):
            coordinates[each] = indexing.as_checked_index(folded(indices), x, room)
        elif have != room:
            coordinates[each] = indexing.as_checked_index(folded(coordinates[each]), x, room)
    return indexing.flat_index(coordinates, x.shape)


@translates("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.take_checked(x.reshape(x.size), _element_offsets(x, indices, axis), 0)


@translates("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    coordinates = _coordinates(indices)
    batches = (positions(indices[..., 0], axis) for axis in range(batch_dims))
    return x[(*map(folded, batches), *coordinates)]


def _coordinates(indices: Value) -> tuple[Any, ...]:
    return tuple(folded(indices[..., each]) for each in range(int(indices.shape[-1])))


def _reduced(scatter: Callable[..., Value], x: Value, updates: Value, reduction: str) -> Value:
    """Apply `scatter(x, updates, function)` with ONNX's `reduction`. A mean counts x too."""
    if reduction != "mean":
        return scatter(x, updates, choice("reduction", reduction, _FUNCTIONS))
    wide = dtypes.widened(x.dtype) if x.dtype in dtypes.FLOATS else dtypes.INT64
    totals = scatter(x.astype(wide), updates.astype(wide), "add")
    counts = scatter(x.graph.ones(x.shape, wide), 1, "add")
    return (totals / counts if wide in dtypes.FLOATS else totals // counts).astype(x.dtype)


@translates("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    offsets = _element_offsets(x, indices, axis)
    flat = _reduced(
        lambda x, new, f: scattered(x, offsets, new, 0, f), x.reshape(x.size), updates, reduction
    )
    return flat.reshape(x.shape)


@translates("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    key = _coordinates(indices)
    return _reduced(lambda x, new, f: subscript.at(x, key, new, f), x, updates, reduction)


@translates(MASKED_SCATTER)
def masked_scatter(x: Value, mask: Value, values: Value, start: Value, axis: Value) -> Value:
    """Put the values in order at the mask's true elements. Too few are an index out of range."""
    if size(start) or size(axis):
        raise Error("graphc supports NonZero only in an exporter's masked assignment")
    is_set = mask.astype(dtypes.BOOL).reshape(mask.size)
    turns = where(is_set, reduce.cumulative_sum(is_set), 0)
    rows = slicing.pad(values, [(1, 0), *[(0, 0)] * (values.ndim - 1)])  # there may be none
    is_set = is_set.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))
    return where(is_set, indexing.take(rows, turns, 0).reshape(x.shape), x)


@translates("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = as_axis(axis, cache.ndim)
    times = positions(update, axis)
    times = times if starts is None else times + along_axis(starts, 0, cache)
    times = choice("mode", mode, {"linear": times, "circular": times % cache.shape[axis]})
    return scatter_elements(cache, movement.broadcast_to(times, update.shape), update, axis=axis)


@translates("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """Translate `OneHot`, in which an index out of range is no error but gives an all-off row."""
    count = size(depth.astype(dtypes.INT64))
    classes = movement.expand_dims(indices.astype(dtypes.INT64), axis)
    choices = along_axis(indices.graph.arange(count), as_axis(axis, classes.ndim), classes)
    return where(where(classes < 0, classes + count, classes) == choices, values[1], values[0])


@translates("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    times, ends = positions(x, time_axis), along_axis(lengths, batch_axis, x)
    source = movement.broadcast_to(where(times < ends, ends - 1 - times, times), x.shape)
    return gather_elements(x, source, axis=time_axis)
