"""Ops that cut arrays along an axis and join them. They cost no kernel."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.ir import dims
from graphc.ir.assumptions import assume_at_most
from graphc.ir.dims import Dim, Size
from graphc.ir.dtypes import BOOL
from graphc.ir.index import never_holds, within
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Element, Holds, Literal, Scalar
from graphc.ir.sharding import Partition, Split
from graphc.ir.types import (
    Axes,
    TensorType,
    as_axes,
    as_axis,
    as_integer,
    as_shape,
    as_size,
    same_shape,
    with_axis,
)
from graphc.ops import promotion
from graphc.ops.core import Value
from graphc.ops.creation import zeros_like
from graphc.ops.elementwise import clip
from graphc.ops.movement import broadcast_to, expand_dims, reshape, squeeze
from graphc.ops.operation import operation
from graphc.ops.passing import where
from graphc.ops.vocabulary import VOCABULARY

_CONCAT_FAN_IN = 8  # every element tests each part, so long lists join as a tree


@dataclass(frozen=True)
class AlongAxis(Op):
    """An op that works along one axis, and so can be split along any other."""

    axis: int

    def shard(self, slot: int, split: Split, *operands: TensorType) -> Partition | None:
        return None if split.axis == self.axis else Partition((split,) * len(operands), split)

    def batch(self, length: Size) -> Op:
        return replace(self, axis=self.axis + 1)


@dataclass(frozen=True)
class _Strided(AlongAxis):
    """A view that concerns the elements at start, start + step, ... along the axis."""

    kind = Kind.VIEW
    start: Size
    step: int

    def check_fits(self, size: Size, whole: TensorType) -> None:
        extent = whole.shape[self.axis]
        for end in (self.start, self.start + (size - 1) * self.step):
            if not (isinstance(size, int) and isinstance(extent, int) and isinstance(end, int)):
                assume_at_most(0, end, given=size)
                assume_at_most(end + 1, extent, given=size)
            elif size > 0 and not 0 <= end < extent:
                raise Error(f"index {end} is outside axis {self.axis}, of size {extent}")

    def key(self, size: int) -> tuple[builtins.slice, ...]:
        start = int(self.start) if size else 0
        stop = start + size * self.step
        along = builtins.slice(start, stop if stop >= 0 else None, self.step)
        return (*[builtins.slice(None)] * self.axis, along)


@dataclass(frozen=True)
class Narrow(_Strided):
    name, is_slice = "narrow", True
    size: Size

    def infer(self, x: TensorType) -> TensorType:
        self.check_fits(self.size, x)
        return TensorType(as_shape(with_axis(x.shape, self.axis, self.size)), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x[self.key(int(self.size))]

    def simplified(self, type_: TensorType, x: Value) -> Any:
        if self.step == 1 and type_ == x.type:
            return x
        if not isinstance(inner := x.op, Narrow) or inner.axis != self.axis:
            return None
        start = inner.start + self.start * inner.step
        return narrow(x.operands[0], self.axis, start, self.size, self.step * inner.step)

    def leaves_out(self, slot: int) -> bool:
        return True

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Value:
        return overlay(zeros_like(x), grad, self.axis, self.start, self.step)

    def lower(self, at: Element) -> Scalar:
        index = at.position[self.axis] * self.step + int(self.start)
        return at.read(0, with_axis(at.position, self.axis, index))


@dataclass(frozen=True)
class Overlay(_Strided):
    """The first operand, with the second in place of a slice. The adjoint of `Narrow`."""

    name, cost, reads_once = "overlay", 2, True

    def infer(self, x: TensorType, part: TensorType) -> TensorType:
        rests = (with_axis(each.shape, self.axis) for each in (x, part))
        if len(part.shape) != len(x.shape) or not same_shape(*rests):
            raise Error(f"shapes differ outside axis {self.axis}")
        self.check_fits(part.shape[self.axis], x)
        return x

    def reference(self, x: np.ndarray, part: np.ndarray) -> np.ndarray:
        result = x.copy()
        result[self.key(part.shape[self.axis])] = part
        return result

    def simplified(self, type_: TensorType, x: Value, part: Value) -> Any:
        return part if self.step == 1 and type_ == part.type else None

    def on_empty(self, type_: TensorType, x: Value, part: Value) -> Value:
        return x

    def leaves_out(self, slot: int) -> bool:
        return slot == 0

    def vjp(self, slot: int, grad: Value, out: Value, x: Value, part: Value) -> Value:
        if slot == 0:
            return overlay(grad, zeros_like(part), self.axis, self.start, self.step)
        return narrow(grad, self.axis, self.start, part.shape[self.axis], self.step)

    def lower(self, at: Element) -> Scalar:
        stride = abs(self.step)
        distance = (at.position[self.axis] - int(self.start)) * (self.step // stride)
        index = distance // stride
        guard = within(index, at.operands[1].extents[self.axis]) + within(distance % stride, 1)
        if never_holds(guard):
            return at.read(0, at.position)
        part = at.read(1, with_axis(at.position, self.axis, index), guard)
        if not guard:
            return part
        return Call(at.type.dtype, "?", (Holds(BOOL, guard), part, at.read(0, at.position)))


@dataclass(frozen=True)
class Concat(AlongAxis):
    name, kind, cost, reads_once = "concat", Kind.VIEW, 2, True

    def infer(self, *parts: TensorType) -> TensorType:
        rank, rest = len(parts[0].shape), with_axis(parts[0].shape, self.axis)
        for part in parts:
            if len(part.shape) != rank or not same_shape(with_axis(part.shape, self.axis), rest):
                raise Error(f"shapes differ outside axis {self.axis}")
        total = sum(part.shape[self.axis] for part in parts)
        return TensorType(with_axis(parts[0].shape, self.axis, total), parts[0].dtype)

    def reference(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)

    def on_empty(self, type_: TensorType, *parts: Value) -> Value:
        return concat([part for part in parts if part.size != 0], self.axis)

    def vjp(self, slot: int, grad: Value, out: Value, *parts: Value) -> Value:
        start = sum(part.shape[self.axis] for part in parts[:slot])
        return narrow(grad, self.axis, start, parts[slot].shape[self.axis])

    def lower(self, at: Element) -> Scalar:
        result: Scalar | None = None
        index = at.position[self.axis]
        for slot, part in enumerate(at.operands):
            guard = within(index, part.extents[self.axis])
            if not never_holds(guard):
                element = at.read(slot, with_axis(at.position, self.axis, index), guard)
                choice = None if result is None else (Holds(BOOL, guard), element, result)
                result = element if choice is None else Call(at.type.dtype, "?", choice)
            index -= part.extents[self.axis]
        return result or Literal(at.type.dtype, 0)


@operation
def narrow(x: Value, axis: int, start: Size, size: Size, step: int = 1) -> Value:
    """`size` elements along an axis, from `start`."""
    op = Narrow(as_axis(axis, x.ndim), as_size(start), _as_step(step), as_size(size))
    is_whole = (op.start, op.step, op.size) == (0, 1, x.shape[op.axis])
    return x if is_whole else x.graph.apply(op, x)


@operation
def overlay(x: Value, part: Value, axis: int, start: Size, step: int = 1) -> Value:
    """x, with `part` laid over it along an axis, from `start`."""
    op = Overlay(as_axis(axis, x.ndim), as_size(start), _as_step(step))
    return x.graph.apply(op, x, promotion.as_value(part, x, x.dtype))


@operation
def slice(x: Value, axis: int = 0, start: Any = None, stop: Any = None, step: Any = None) -> Value:
    """Python's `start:stop:step` along an axis."""
    extent = x.shape[as_axis(axis, x.ndim)]
    return narrow(x, axis, *resolve_slice(builtins.slice(start, stop, step), extent))


def resolve_slice(key: builtins.slice, extent: Size) -> tuple[Size, Size, int]:
    """Return the start, size and step that a Python slice selects from `extent` elements."""
    if any(isinstance(bound, Value) for bound in (key.start, key.stop, key.step)):
        raise Error("a slice cannot start or stop at a value: index with start + g.arange(size)")
    start, stop = (None if bound is None else as_size(bound) for bound in (key.start, key.stop))
    step = 1 if key.step is None else _as_step(key.step)
    if step < 0:
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
        first, size, _ = resolve_slice(builtins.slice(start, stop, -step), extent)
        return extent - 1 - first, size, step

    # A named bound is taken to lie inside the axis, so that x[:time] has exactly that size.
    low = 0 if start is None else dims.from_front(start, extent)
    low = low if isinstance(start, Dim) else dims.positive_part(low)
    high = extent if stop is None else dims.from_front(stop, extent)
    is_clamped = isinstance(stop, int) and stop > 0
    high = dims.smaller(high, extent) if is_clamped else high
    span = high if is_clamped and low == 0 else dims.positive_part(high - low)
    return low, (span + step - 1) // step, step


@operation
def flip(x: Value, axis: Axes = None) -> Value:
    """x with some axes reversed; by default, all of them."""
    for each in as_axes(axis, x.ndim):
        x = slice(x, each, step=-1)
    return x


@operation
def roll(x: Value, shift: int, axis: int | None = None) -> Value:
    """x shifted along an axis. What leaves one end enters the other."""
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), x.shape)
    extent = x.shape[as_axis(axis, x.ndim)]
    if extent == 0:
        return x
    period = extent + 1 - dims.is_positive(extent)  # a named size may turn out to be 0
    kept = -as_integer(shift, "the shift") % period
    return concat([narrow(x, axis, kept, extent - kept), narrow(x, axis, 0, kept)], axis)


@operation
def pad(x: Value, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Value:
    """x with a border: one width, one (before, after) pair, or a pair for each axis.

    The modes are constant, edge, reflect and wrap.
    """
    try:
        widths = np.broadcast_to(np.array(pad_width, object), (x.ndim, 2))
    except ValueError:
        raise Error(f"{pad_width!r} is not a (before, after) pair for each axis") from None
    if mode not in (modes := ("constant", "edge", "reflect", "wrap")):
        raise unknown("mode", mode, modes)
    for axis, (before, after) in enumerate(map(as_shape, widths)):
        if (before, after) == (0, 0):
            continue
        extent = x.shape[axis]
        if mode == "constant":
            shape = with_axis(x.shape, axis, before + extent + after)
            border = broadcast_to(promotion.as_value(constant_values, x, x.dtype), shape)
            x = overlay(border, x, axis, before)
        else:
            position = x.graph.arange(-before, extent + after)
            # By name, since `indexing` is built on this module.
            x = VOCABULARY["take"](x, _source_of_border(position, extent, mode), axis)
    return x


def _source_of_border(position: Value, extent: Size, mode: str) -> Any:
    if mode == "edge":
        return clip(position, 0, extent - 1)
    if mode == "wrap":
        return position % extent
    return (extent - 1) - abs(position % (2 * extent - 2) - (extent - 1))


@operation
def concat(arrays: Sequence[Any], axis: int | None = 0) -> Value:
    """Arrays joined along an axis that they have."""
    parts = promotion.promote(_as_list(arrays))
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    op = Concat(as_axis(axis, parts[0].ndim))
    while len(parts) > 1:
        runs = [parts[i : i + _CONCAT_FAN_IN] for i in range(0, len(parts), _CONCAT_FAN_IN)]
        parts = [run[0].graph.apply(op, *run) if len(run) > 1 else run[0] for run in runs]
    return parts[0]


@operation
def stack(arrays: Sequence[Any], axis: int = 0) -> Value:
    """Arrays joined along a new axis."""
    return concat([expand_dims(part, axis) for part in promotion.promote(_as_list(arrays))], axis)


@operation
def unstack(x: Value, axis: int = 0) -> tuple[Value, ...]:
    """The slices of x along an axis, without that axis."""
    extent = int(x.shape[as_axis(axis, x.ndim)])
    return tuple(squeeze(narrow(x, axis, start, 1), axis) for start in range(extent))


@operation
def split(x: Value, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Value]:
    """x cut along an axis: into that many equal parts, or at those indices."""
    if isinstance(indices_or_sections, Sequence | np.ndarray):
        cuts = itertools.pairwise([None, *indices_or_sections, None])
        return [slice(x, axis, start, stop) for start, stop in cuts]
    count, extent = as_integer(indices_or_sections, "the count"), x.shape[as_axis(axis, x.ndim)]
    if count < 1 or not dims.may_equal(extent // count * count, extent):
        raise Error(f"{extent} elements do not divide into {count} equal parts")
    axis = as_axis(axis, x.ndim)
    return list(unstack(reshape(x, with_axis(x.shape, axis, count, extent // count)), axis))


@operation
def tril(x: Value, k: int = 0) -> Value:
    """x with zeros above the k-th diagonal."""
    return where(_diagonal_numbers(x) <= k, x, zeros_like(x))


@operation
def triu(x: Value, k: int = 0) -> Value:
    """x with zeros below the k-th diagonal."""
    return where(_diagonal_numbers(x) >= k, x, zeros_like(x))


def _diagonal_numbers(x: Value) -> Any:
    rows, columns = (x.shape[as_axis(axis, x.ndim)] for axis in (-2, -1))
    return x.graph.arange(columns, dtype="int32") - x.graph.arange(rows, dtype="int32")[:, None]


def _as_step(step: Any) -> int:
    if as_integer(step, "the step") == 0:
        raise Error("the step cannot be zero")
    return int(step)


def _as_list(arrays: Any) -> Sequence[Any]:
    if not isinstance(arrays, list | tuple):
        raise Error("expected a list of values")
    return arrays
