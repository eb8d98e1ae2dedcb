"""Views that are given by their strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import fx

from graphc.errors import Error
from graphc.frontends.torch.ops.shapes import at_least_1d
from graphc.frontends.torch.table import AtenCall, translates
from graphc.frontends.torch.tensors import inverse, memory_order, traced
from graphc.ir.dims import Size
from graphc.ir.types import as_axis
from graphc.ops import slicing
from graphc.ops.core import Builder, Value
from graphc.ops.indexing import scatter_checked, take_checked
from graphc.ops.movement import broadcast_to, moveaxis, permute_dims
from graphc.ops.windows import windows


def span(shape: Sequence[Size], strides: Sequence[Size]) -> Any:
    """Count the elements from the first of a strided tensor to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * x for n, x in zip(shape, strides, strict=True))


def strided(flat: Value, shape: Sequence[int], strides: Sequence[int]) -> Value:
    """View a vector at some strides: as slices where those nest, and else by a gather."""
    if 0 in shape:
        return flat.graph.zeros(shape, flat.dtype)
    axes = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    axes.sort(key=lambda axis: -strides[axis])
    steps = [strides[axis] for axis in axes] + [1]
    outers = [shape[axes[0]] * steps[0] if axes else 1, *steps[:-1]]
    room, sizes = list(map(divmod, outers, steps)), [shape[axis] for axis in axes] + [1]
    if any(rest or count < size for (count, rest), size in zip(room, sizes, strict=True)):
        return take_checked(flat, _offsets(flat.graph, shape, strides), 0)
    padded = slicing.pad(flat, [(0, outers[0] - int(flat.size))])
    part = padded.reshape([count for count, _ in room])[tuple(map(slice, sizes))]
    ordered = permute_dims(part.reshape(sizes[:-1]), inverse(axes))
    return broadcast_to(
        ordered.reshape([n if x in axes else 1 for x, n in enumerate(shape)]), shape
    )


def _offsets(graph: Builder, shape: Sequence[Size], strides: Sequence[Size]) -> Value:
    offsets = graph.zeros((), "int64")
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets[..., None] + graph.arange(size) * stride
    return offsets


def _memory(call: AtenCall, start: Any, count: Any) -> tuple[Value, Size]:
    """Return the first operand in the order of its memory, and where `start` lies in that."""
    node: fx.Node = call.node.args[0]
    tensor, x = traced(node), call.value_of(node)
    order, own_start = memory_order(tensor), call.symbols.translate(tensor.storage_offset())
    strides = [call.symbols.translate(stride) for stride in tensor.stride()]
    dense = (math.prod(x.shape[n] for n in order[rank + 1 :]) for rank in range(x.ndim))
    if any(x.shape[n] != 1 and strides[n] != step for n, step in zip(order, dense, strict=True)):
        raise Error("it reads the memory of a tensor that is not dense")
    start = 0 if start is None else start - own_start
    if count != x.size and not 0 <= int(start) <= int(x.size - count):
        raise Error("it reads memory outside of its operand")
    return permute_dims(x, order).reshape(x.size), start


@translates("as_strided prims::as_strided")
def as_strided(
    x: Value, shape: Sequence[Size], strides: Sequence[Size], start: Any, *, call: AtenCall
) -> Value:
    tensor, translate = traced(call.node.args[0]), call.symbols.translate
    has_strides = list(strides) == list(map(translate, tensor.stride()))
    if (
        tuple(shape) == x.shape
        and has_strides
        and start in (None, translate(tensor.storage_offset()))
    ):
        return x
    flat, start = _memory(call, start, count := span(shape, strides))
    flat = slicing.narrow(flat, 0, start, count)
    if all(isinstance(number, int) for number in (*shape, *strides)):
        return strided(flat, list(map(int, shape)), list(map(int, strides)))
    return take_checked(flat, _offsets(x.graph, shape, strides), 0)


@translates("as_strided_scatter prims::as_strided_scatter")
def as_strided_scatter(
    x: Value, part: Value, shape: Any, strides: Any, start: Any, *, call: AtenCall
) -> Value:
    flat, start = _memory(call, start, span(shape, strides))
    flat = scatter_checked(flat, _offsets(x.graph, shape, strides) + start, part, 0, adds=False)
    order = memory_order(traced(call.node.args[0]))
    return permute_dims(flat.reshape([x.shape[axis] for axis in order]), inverse(order))


@translates("unfold")
def unfold(x: Value, axis: int, size: int, step: int, *, call: AtenCall) -> Value | None:
    if 0 in call.shape:
        return None
    axis = as_axis(axis, (x := at_least_1d(x)).ndim)
    return moveaxis(windows(moveaxis(x, axis, -1), [size], [step], [1]), -2, axis).reshape(
        call.shape
    )


def _diagonal_steps(x: Value, offset: int, count: Size) -> tuple[Value, Size, int]:
    """Merge the last two axes of x. Return that, and the start and the step of a diagonal in it."""
    *batch, rows, columns = x.shape
    start = 0 if count == 0 else offset if offset >= 0 else -offset * columns
    return x.reshape(*batch, rows * columns), start, int(columns) + 1


@translates("diagonal.default")
def diagonal(x: Value, offset: int, first: int, second: int, *, call: AtenCall) -> Value:
    count = call.shape[-1]
    flat, start, step = _diagonal_steps(moveaxis(x, (first, second), (-2, -1)), offset, count)
    return slicing.narrow(flat, -1, start, count, step)


@translates("diagonal_scatter")
def diagonal_scatter(x: Value, part: Value, offset: int, first: int, second: int) -> Value:
    moved = moveaxis(x, (first, second), (-2, -1))
    flat, start, step = _diagonal_steps(moved, offset, part.shape[-1])
    flat = slicing.overlay(flat, part.astype(x.dtype), -1, start, step)
    return moveaxis(flat.reshape(moved.shape), (-2, -1), (first, second))
