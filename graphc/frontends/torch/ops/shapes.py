"""Reshaping, cutting and joining. The result's shape is the one that tracing saw."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from graphc.frontends.torch.ops.pullback import pullback
from graphc.frontends.torch.table import AtenCall, translates
from graphc.frontends.torch.tensors import traced
from graphc.ir import dims
from graphc.ir.dims import Size
from graphc.ir.types import as_axis, with_axis
from graphc.ops import movement, slicing
from graphc.ops.core import Value
from graphc.ops.creation import zeros_like

_TO_THE_END = 1 << 62  # PyTorch writes an open end as the largest int64


def at_least_1d(x: Value) -> Value:
    """PyTorch lets a scalar pass for a vector, wherever an axis is named."""
    return x if x.ndim else x.reshape(1)


@translates("view.default _unsafe_view reshape _reshape_alias squeeze unsqueeze")
@translates("prims::reshape prims::squeeze prims::split_dim prims::collapse_view prims::collapse")
def reshape(x: Value, *_: Any, call: AtenCall) -> Value:
    return x.reshape(call.shape)


@translates("expand")
def expand(x: Value, _: Any, *, call: AtenCall, implicit: bool) -> Value:
    return movement.broadcast_to(x, call.shape)


@translates("prims::broadcast_in_dim")
def broadcast_in_dim(x: Value, shape: Sequence[Size], axes: Sequence[int]) -> Value:
    sizes = dict(zip(axes, x.shape, strict=True))
    return movement.broadcast_to(x.reshape([sizes.get(n, 1) for n in range(len(shape))]), shape)


translates("permute prims::transpose")(lambda x, axes: movement.permute_dims(x, axes))
translates("t")(lambda x: x.T)
translates("transpose.int")(lambda x, a, b: movement.swapaxes(x, a, b) if x.ndim else x)
translates("flip prims::rev")(lambda x, axes: slicing.flip(x, axes) if x.ndim and axes else x)
translates("tril")(lambda x, diagonal: slicing.tril(x, diagonal))
translates("triu")(lambda x, diagonal: slicing.triu(x, diagonal))


@translates("repeat")
def tile(x: Value, repeats: Sequence[Size]) -> Value:
    return movement.tile(x, repeats)


def _start(start: Any, extent: Size) -> Size:
    """Return where a slice begins, which PyTorch clamps into the axis."""
    if isinstance(start, int) and start >= _TO_THE_END:
        return extent
    return dims.smaller(dims.positive_part(dims.from_front(start or 0, extent)), extent)


@translates("slice")
def narrow(x: Value, axis: int, start: Any, _: Any, step: int, *, call: AtenCall) -> Value:
    if call.shape == x.shape:
        return x
    return slicing.narrow(x, axis, _start(start, x.shape[axis]), call.shape[axis], step)


@translates("slice_scatter")
def slice_scatter(x: Value, part: Value, axis: int, start: Any, _: Any, step: int) -> Value:
    part = part.astype(x.dtype)
    if part.shape == x.shape:
        return part
    return slicing.overlay(x, part, axis, _start(start, x.shape[axis]), step)


@translates("select.int")
def select(x: Value, axis: int, index: Size, *, call: AtenCall) -> Value:
    return slicing.narrow(x, axis, dims.from_front(index, x.shape[axis]), 1).reshape(call.shape)


@translates("select_scatter")
def select_scatter(x: Value, part: Value, axis: int, index: Size) -> Value:
    part = part.astype(x.dtype).reshape(with_axis(x.shape, as_axis(axis, x.ndim), 1))
    return slicing.overlay(x, part, axis, dims.from_front(index, x.shape[axis]))


@translates("split.Tensor split_with_sizes")
def split(x: Value, _: Any, axis: int, *, call: AtenCall) -> list[Value]:
    sizes = [call.symbols.shape(part)[axis] for part in traced(call.node)]
    starts = itertools.accumulate(sizes, initial=0)
    return [slicing.narrow(x, axis, *each) for each in zip(starts, sizes, strict=False)]


translates("unbind.int")(lambda x, axis: slicing.unstack(x, axis))


@translates("cat prims::cat")
def concat(parts: Sequence[Value], axis: int, *, call: AtenCall) -> Value | None:
    kept = [x.astype(call.dtype) for x in parts if x.shape != (0,)]  # which fits any shape
    return slicing.concat(kept, axis) if kept else None


def _padded(x: Value, widths: Sequence[Size], **options: Any) -> Value:
    """The widths begin with the last axis. A negative one cuts."""
    pairs = [*zip(widths[::2], widths[1::2], strict=True)][::-1]
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    added = [tuple(map(dims.positive_part, pair)) for pair in pairs]
    x = slicing.pad(x, added, **options) if x.ndim else x
    for axis, pair in enumerate(pairs):
        before, after = (dims.positive_part(-width) for width in pair)
        if (before, after) != (0, 0):
            x = slicing.narrow(x, axis, before, x.shape[axis] - before - after)
    return x


translates("constant_pad_nd")(lambda x, widths, fill: _padded(x, widths, constant_values=fill))


def _border(name: str, mode: str) -> None:
    def forward(x: Value, widths: Sequence[Size]) -> Value:
        return _padded(x, widths, mode=mode)

    def backward(grad: Value, x: Value, widths: Sequence[Size]) -> Value | None:
        return pullback(lambda x: forward(x, widths), zeros_like(x), grad)

    for rank in (1, 2, 3):
        translates(f"{name}_pad{rank}d")(forward)
        translates(f"{name}_pad{rank}d_backward")(backward)


_border("reflection", "reflect")
_border("replication", "edge")
