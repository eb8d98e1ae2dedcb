"""Ops that read a shape or rearrange elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from graphc.errors import Error
from graphc.frontends.onnx.folding import NotKnown, extents, numbers, sizes
from graphc.frontends.onnx.table import OnnxNode, choice, translates
from graphc.ir import dims, dtypes
from graphc.ir.dims import Dim, Size
from graphc.ir.types import as_axes, as_axis, broadcast_shapes, product, with_axis
from graphc.ops import movement, slicing
from graphc.ops.core import Value
from graphc.ops.passing import where

_ENDLESS = 2**31 - 1  # exporters write an open bound as the extreme of int32 or int64


@translates("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    shape = x.shape[start:end]
    if all(isinstance(size, int) for size in shape):
        return x.graph.constant(shape, dtypes.INT64)
    return slicing.concat([x.graph.full(1, size, dtypes.INT64) for size in shape])


@translates("Size")
def size_of(x: Value) -> Value:
    return x.graph.constant(x.size, dtypes.INT64)


@translates("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    wanted = enumerate(sizes(shape))
    return x.reshape([x.shape[n] if size == 0 and not allowzero else size for n, size in wanted])


@translates("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return x.reshape(product(x.shape[:axis]), product(x.shape[axis:]))


@translates("Squeeze")
def squeeze(x: Value, axes: Any = None) -> Value:
    if axes is None:
        extents(x.shape)  # a named size would go only in the calls where it is 1
        return movement.squeeze(x)
    dropped = as_axes(numbers(axes), x.ndim)
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@translates("Unsqueeze")
def unsqueeze(x: Value, axes: Any) -> Value:
    return movement.expand_dims(x, numbers(axes))


@translates("Transpose")
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    return movement.transpose(x, perm)


@translates("Expand")
def expand(x: Value, shape: Value) -> Value:
    return movement.broadcast_to(x, broadcast_shapes(x.shape, tuple(sizes(shape))))


@translates("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return movement.tile(x, sizes(repeats))


@translates("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return slicing.concat(parts, axis)


@translates("Split")
def split(
    x: Value, split: Any = None, *, node: OnnxNode, axis: int = 0, num_outputs: int | None = None
) -> tuple[Value, ...]:
    if split is not None:
        return tuple(cut(x, sizes(split), axis))
    count, extent = num_outputs or len(node.outputs), x.shape[as_axis(axis, x.ndim)]
    each = extent // count if extent % count == 0 else (extent + count - 1) // count
    return tuple(cut(x, [*[each] * (count - 1), extent - each * (count - 1)], axis))


def cut(x: Value, lengths: Sequence[Size], axis: int) -> list[Value]:
    *starts, total = itertools.accumulate(lengths, initial=0)
    if isinstance(extent := x.shape[as_axis(axis, x.ndim)], int) and not dims.may_equal(
        total, extent
    ):
        raise Error(f"the parts {list(lengths)} do not add up to {extent}")
    return [slicing.narrow(x, axis, *part) for part in zip(starts, lengths, strict=True)]


@translates("Slice")
def slice_(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    count = int(starts.size)
    along, strides = numbers(axes) or range(count), numbers(steps) or [1] * count
    for axis, *key in zip(along, sizes(starts), sizes(ends), strides, strict=True):
        x = _slice(x, as_axis(axis, x.ndim), *key)
    return x


def _slice(x: Value, axis: int, start: Any, stop: Any, step: int) -> Value:
    extent = x.shape[axis]
    if isinstance(extent, int) and isinstance(start, int) and isinstance(stop, int):
        # Unlike Python, a backward slice that starts before the axis has its first element.
        chosen = range(extent)[max(start, -extent) : stop : step]
        return slicing.narrow(x, axis, chosen.start if chosen else 0, len(chosen), step)
    forward = 1 if step > 0 else -1
    start, stop = _bound(start, -forward), _bound(stop, forward)
    if step == 1 and (start, stop) in ((0, 1), (-1, None)):
        # Its size must be a plain 1 if it is to broadcast, so the axis may not be empty.
        return slicing.narrow(x, axis, dims.from_front(start, extent), 1)
    return slicing.slice(x, axis, start, stop, step)


def _bound(bound: Size, open_side: int) -> Size | None:
    if not isinstance(bound, Dim):
        return None if bound * open_side >= _ENDLESS else bound
    # `time - 1` counts from the front and `-time` from the back, but `1 - time` may do either.
    names = dims.names_in(bound)
    if dims.evaluate(bound, dict.fromkeys(names, _ENDLESS)) < 0 and dims.positive_part(bound) != 0:
        raise NotKnown(sizes=names)
    return bound


@translates("Pad")
def pad(
    x: Value,
    pads: Value,
    constant_value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    along, flat = as_axes(numbers(axes), x.ndim), sizes(pads)
    fill = 0 if constant_value is None else constant_value.reshape(())
    for axis, before, after in zip(along, flat[: len(along)], flat[len(along) :], strict=True):
        x = pad_axis(x, axis, before, after, mode, fill)
    return x


def pad_axis(
    x: Value, axis: int, before: Size, after: Size, mode: str = "constant", fill: Any = 0
) -> Value:
    """Pad one axis of x. A negative width crops it."""

    def cropped(whole: Value) -> Value:
        front, back = dims.positive_part(-before), dims.positive_part(-after)
        return slicing.narrow(whole, axis, front, whole.shape[axis] - front - back)

    widths = with_axis([(0, 0)] * x.ndim, axis, tuple(map(dims.positive_part, (before, after))))
    if mode == "constant":  # whose border may be cropped too
        return cropped(slicing.pad(x, widths, mode, fill))
    return slicing.pad(cropped(x), widths, mode)


@translates("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = (x.graph.arange(size) for size in x.shape[-2:])
    above = columns - rows[:, None] - (0 if k is None else k.reshape(()))
    return where(above >= 0 if upper else above <= 0, x, x.graph.zeros((), x.dtype))


@translates("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), b = x.shape, blocksize
    depth = channels // b**2
    layouts = {
        "DCR": ((b, b, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, b, b), (0, 1, 4, 2, 5, 3)),
    }
    parts, order = choice("mode", mode, layouts)
    blocks = x.reshape(batch, *parts, height, width).transpose(order)
    return blocks.reshape(batch, depth, height * b, width * b)


@translates("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), b = x.shape, blocksize
    order = choice("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = x.reshape(batch, channels, height // b, b, width // b, b).transpose(order)
    return blocks.reshape(batch, channels * b * b, height // b, width // b)
