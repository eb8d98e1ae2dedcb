"""Convolutions, their gradients and their transposes: one op, with the channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.op import Kind
from graphc.ir.sharding import PARTIAL, REPLICATED, Partition, Sharding, Split
from graphc.ir.types import TensorType, as_count, as_shape, product, same_shape
from graphc.ops import promotion
from graphc.ops.batching import Examples
from graphc.ops.core import Value
from graphc.ops.linalg import checked_precision, matmul
from graphc.ops.movement import moveaxis, permute_dims, reshape
from graphc.ops.operation import operation
from graphc.ops.windows import Slide, Sliding, window_counts

# The first and the last axis of each array: the batch, and the channels that go in or come out.
_AXES = {"input": "ni", "output": "no", "weight": "oi"}


@dataclass(frozen=True)
class Convolution(Sliding):
    """The sum of output * weight * windows of input, differentiated by the one that it `gives`.

    The operands are the other two, in the order input, output, weight. So its gradients are its
    like. The weight is (outputs, *taps, inputs of a group).
    """

    name, kind = "convolution", Kind.ANCHOR
    is_composite = is_contraction = True

    gives: str = "output"
    groups: int = 1
    precision: str | None = None

    @property
    def takes(self) -> list[str]:
        return [role for role in _AXES if role != self.gives]

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        if {len(a.shape), len(b.shape)} != {self.rank + 2}:
            raise Error(f"expected {self.rank} spatial axes, beside the batch and the channels")
        if self.gives == "weight":
            shape = b.shape[-1], *self.taps, a.shape[-1] // self.groups
        else:
            channels = b.shape[0] if self.gives == "output" else b.shape[-1] * self.groups
            shape = a.shape[0], *self.extents, channels
        shapes = {self.gives: shape, **dict(zip(self.takes, (a.shape, b.shape), strict=True))}
        x, y, w = map(shapes.__getitem__, _AXES)
        if int(y[-1]) % self.groups or int(x[-1]) % self.groups:
            raise Error(f"{x[-1]} and {y[-1]} channels do not divide into {self.groups} groups")
        if not same_shape((x[0], *w), (y[0], y[-1], *self.taps, x[-1] // self.groups)):
            raise Error(f"the weight does not take {x[-1]} channels to {y[-1]}")
        return TensorType(as_shape(shape), a.dtype)

    def vjp(self, slot: int, grad: Value, out: Value, *operands: Value) -> Value:
        arrays = {self.gives: grad, **dict(zip(self.takes, operands, strict=True))}
        op = replace(self, gives=self.takes[slot], extents=operands[slot].shape[1:-1])
        return grad.graph.apply(op, *map(arrays.__getitem__, op.takes))

    def vmap(self, a: Examples, b: Examples) -> Any:
        """With a shared weight, the examples join the batch. Otherwise: im2col, a batched GEMM."""
        if self.gives == "weight" or b.is_batched:
            return NotImplemented
        return a.unmerged(b.value.graph.apply(self, a.merged(0), b.value), 0)

    def shard(self, slot: int, split: Split, *_: TensorType) -> Partition | None:
        ends = 0, self.rank + 1
        label = dict(zip(ends, _AXES[self.takes[slot]], strict=True)).get(split.axis)
        if label is None or (label != "n" and self.groups > 1):
            return None

        def of(role: str, otherwise: Sharding) -> Sharding:
            return (
                split.along(ends[_AXES[role].index(label)]) if label in _AXES[role] else otherwise
            )

        return Partition(
            tuple(of(role, REPLICATED) for role in self.takes), of(self.gives, PARTIAL)
        )

    def rereads(self, slot: int) -> bool:
        return True

    def slide(self, extents: Any) -> Slide:
        """Return the im2col view of its first operand, with windows of these extents."""
        geometry = self.taps, self.strides, self.dilations, self.before
        return Slide(*geometry, extents, self.gives == "input")

    def expanded(self, a: Value, b: Value) -> Value:
        shape, taps, groups = self.infer(a.type, b.type).shape, math.prod(self.taps), self.groups
        slide = self.slide(b.shape[1:-1] if self.gives == "weight" else self.extents)
        places, channels = product((a.shape[0], *slide.extents)), a.shape[-1] // groups
        windows = reshape(a.graph.apply(slide, a), (places, taps, groups, channels))
        rows = reshape(moveaxis(windows, 2, 0), (groups, places, taps * channels))
        if self.gives == "weight":
            outputs = permute_dims(reshape(b, (places, groups, shape[0] // groups)), (1, 2, 0))
            return reshape(matmul(outputs, rows, precision=self.precision), shape)
        order = (0, 2, 1, 3) if self.gives == "input" else (0, 2, 3, 1)
        weights = permute_dims(reshape(b, (groups, -1, taps, b.shape[-1])), order)
        columns = reshape(weights, (groups, taps * channels, -1))
        return reshape(moveaxis(matmul(rows, columns, precision=self.precision), 0, 1), shape)


@operation
def convolution(
    a: Any,
    b: Any,
    taps: Any,
    strides: Any,
    dilations: Any,
    before: Any,
    extents: Any,
    gives: str = "output",
    groups: int = 1,
    precision: str | None = None,
) -> Value:
    """The primitive behind `conv2d` and its gradients, on arrays with their channels last."""
    if gives not in _AXES:
        raise unknown("result", gives, _AXES)
    options = gives, as_count(groups, "groups"), checked_precision(precision)
    operands = promotion.promote([a, b], dtypes.floating(promotion.result_type([a, b])))
    op = Convolution.of(taps, strides, dilations, before, extents, *options)
    return operands[0].graph.apply(op, *operands)


def convolve(
    x: Value,
    weight: Value,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilations: Sequence[int],
    groups: int,
    precision: str | None = None,
) -> Value:
    """Convolve (batch, channels, *space) with a weight of (outputs, a group's channels, *taps)."""
    taps = _taps(x, weight, strides)
    padded = [size + sum(pair) for size, pair in zip(x.shape[2:], padding, strict=True)]
    geometry = taps, strides, dilations, [before for before, _ in padding]
    extents = window_counts(padded, taps, strides, dilations)
    x, weight = moveaxis(x, 1, -1), moveaxis(weight, 1, -1)
    return moveaxis(convolution(x, weight, *geometry, extents, "output", groups, precision), -1, 1)


def convolve_transposed(
    x: Value,
    weight: Value,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilations: Sequence[int],
    groups: int,
    precision: str | None = None,
) -> Value:
    """The adjoint of `convolve`. `padding` comes off the result, or if negative adds to it."""
    taps = _taps(x, weight, strides)
    axes = zip(x.shape[2:], taps, strides, dilations, padding, strict=True)
    extents = [(size - 1) * s + (k - 1) * d + 1 - sum(pair) for size, k, s, d, pair in axes]
    geometry = taps, strides, dilations, [before for before, _ in padding]
    x, weight = moveaxis(x, 1, -1), moveaxis(weight, 1, -1)
    return moveaxis(convolution(x, weight, *geometry, extents, "input", groups, precision), -1, 1)


def _taps(x: Value, weight: Value, strides: Sequence[int]) -> list[int]:
    if {x.ndim, weight.ndim} != {len(strides) + 2}:
        raise Error(f"expected a batch, channels, and {len(strides)} spatial axes")
    return list(map(int, weight.shape[2:]))
