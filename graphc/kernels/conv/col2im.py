"""The gradients of pools, as maps in which each pixel visits only the windows that contain it."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.index import Guard, within
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Element, Holds, Literal, Scalar
from graphc.ir.types import TensorType
from graphc.kernels.config import ceil_div
from graphc.ops.core import Value
from graphc.ops.movement import reshape
from graphc.ops.passing import Cast, where
from graphc.ops.reduce import Sum
from graphc.ops.windows import Slide, Sliding

_MOST_WINDOWS = 9
_DEEPEST = 4  # maps between a pool's windows and their gradient


@dataclass(frozen=True)
class InWindow(Sliding):
    """For each pixel, its element in one of the windows that contain it, or zero if there is none.

    The operand is (batch, *windows, *taps, channels). `back` counts from each axis's last window.
    """

    name, kind, cost = "in_window", Kind.VIEW, 2
    pads = reads_once = True

    back: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return TensorType((x.shape[0], *self.extents, x.shape[-1]), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        places = np.ix_(
            *(np.arange(int(n)) + b for n, b in zip(self.extents, self.before, strict=True))
        )
        axes = list(zip(places, self.strides, self.back, strict=True))
        key = [at // s - back for at, s, back in axes] + [at % s + back * s for at, s, back in axes]
        tests = ((at >= 0) & (at < size) for at, size in zip(key, x.shape[1:], strict=False))
        is_inside = functools.reduce(operator.and_, tests)
        pixels: list[Any] = [slice(None), *(np.where(is_inside, at, 0) for at in key)]
        seen = x[tuple(pixels)]
        return np.where(is_inside[..., None], seen, x.dtype.type(0))

    def lower(self, at: Element) -> Scalar:
        batch, *pixel, channel = at.position
        axes = list(
            zip(map(operator.add, pixel, self.before), self.strides, self.back, strict=True)
        )
        key = [i // s - back for i, s, back in axes] + [i % s + back * s for i, s, back in axes]
        guard: Guard = sum(map(within, key, at.operands[0].extents[1:]), ())
        seen = at.read(0, (batch, *key, channel), guard)
        choice = Holds(dtypes.BOOL, guard), seen, Literal(at.type.dtype, 0)
        return Call(at.type.dtype, "?", choice) if guard else seen


def as_col2im(op: Op, operands: Sequence[Value]) -> Value | None:
    """Rewrite the sum that is the VJP of `Slide`, if each pixel lies in few windows."""
    if not isinstance(op, Sum):
        return None
    (taps,) = operands
    slid = taps.operands[0] if isinstance(taps.op, Cast) else taps
    if not isinstance(slide := slid.op, Slide) or not slide.is_reversed:
        return None
    (grad,), counts = slid.operands, list(map(ceil_div, slide.taps, slide.strides))
    is_of_taps = op.axis == tuple(range(1 + slide.rank, slid.ndim - 1)) and grad.ndim == slid.ndim
    if not is_of_taps or max(slide.dilations) > 1 or math.prod(counts) > _MOST_WINDOWS:
        return None
    forward = replace(slide, extents=grad.shape[1 : 1 + slide.rank], is_reversed=False)
    geometry = slide.taps, slide.strides, slide.dilations, slide.before, slide.extents
    views = (InWindow(*geometry, back) for back in itertools.product(*map(range, counts)))
    terms = (_term(grad, view, forward).astype(taps.dtype) for view in views)
    return reshape(functools.reduce(operator.add, terms), op.infer(taps.type).shape)


def _term(grad: Value, view: InWindow, forward: Slide) -> Value:
    """Apply `view`. The maps of a max pool's VJP find the pixel itself in each of its windows."""
    graph, shape = grad.graph, view.infer(grad.type).shape

    def through_maps(x: Value, depth: int) -> Value | None:
        if x.op == forward and x.operands[0].shape == shape:
            return x.operands[0]
        if not depth or not x.op.is_elementwise or x.op.keeps_bytes or x.op.is_step_slice:
            return None
        found = [through_maps(each, depth - 1) for each in x.operands]
        if all(each is None for each in found):
            return None
        pairs = zip(found, x.operands, strict=True)
        return graph.apply(x.op, *(graph.apply(view, b) if a is None else a for a, b in pairs))

    if (term := through_maps(grad, _DEEPEST)) is None:
        return graph.apply(view, grad)
    return where(graph.apply(view, graph.ones(grad.shape, dtypes.BOOL)), term, 0)
