"""Reductions, cumulative sums and products, argmax and top-k."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.frontends.onnx.folding import number, numbers, size
from graphc.frontends.onnx.ops.arithmetic import divide
from graphc.frontends.onnx.ops.shapes import pad_axis
from graphc.frontends.onnx.table import TRANSLATIONS, translates
from graphc.ir import dtypes
from graphc.ir.types import as_axes, as_axis, product
from graphc.nn.activations import logsumexp
from graphc.ops import reduce, slicing, sorting
from graphc.ops.core import Value
from graphc.ops.elementwise import log, sqrt, square
from graphc.ops.movement import moveaxis, squeeze
from graphc.ops.scan import scan

_Axes = tuple[int, ...]


def _reduction(kept: Callable[[Value, _Axes], Value]) -> Callable[..., Value]:
    """Make a reduction's translation from `kept`, which keeps the axes and may give any type."""

    def translation(
        x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        along = as_axes(numbers(axes) or (() if noop_with_empty_axes else None), x.ndim)
        result = kept(x.astype(dtypes.widened(x.dtype)), along).astype(x.dtype)
        return result if keepdims else squeeze(result, along)

    return translation


def _sum(x: Value, axes: _Axes) -> Value:
    return reduce.sum(x, axes, keepdims=True)


def _mean(x: Value, axes: _Axes) -> Value:
    total = _sum(x, axes)
    return divide(total, x.graph.constant(product([x.shape[each] for each in axes]), total.dtype))


TRANSLATIONS.update(
    ReduceL1=_reduction(lambda x, axes: _sum(abs(x), axes)),
    ReduceL2=_reduction(lambda x, axes: sqrt(_sum(square(x), axes))),
    ReduceLogSum=_reduction(lambda x, axes: log(_sum(x, axes))),
    ReduceLogSumExp=_reduction(lambda x, axes: logsumexp(x, axes, keepdims=True)),
    ReduceMax=_reduction(reduce.peak),
    ReduceMean=_reduction(_mean),
    ReduceMin=_reduction(lambda x, axes: reduce.reduced(reduce.Trough, x, axes, True)),
    ReduceProd=_reduction(lambda x, axes: reduce.prod(x, axes, keepdims=True)),
    ReduceSum=_reduction(_sum),
    ReduceSumSquare=_reduction(lambda x, axes: _sum(square(x), axes)),
)


def _search(first: Callable[..., Value]) -> Callable[..., Value]:
    def translation(
        x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Any:
        if not select_last_index:
            return first(x, axis, keepdims=bool(keepdims))
        from_back = first(slicing.flip(x, axis), axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - from_back

    return translation


TRANSLATIONS.update(ArgMax=_search(reduce.argmax), ArgMin=_search(reduce.argmin))


@translates("TopK")
def top_k(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    return sorting.top_k(x, size(k), axis, largest=bool(largest))


def _running(inclusive: Callable[[Value, int], Value], identity: int) -> Callable[..., Value]:
    def translation(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        along = as_axis(number(axis), x.ndim)
        totals = inclusive(slicing.flip(x, along) if reverse else x, along)
        if exclusive:
            totals = pad_axis(totals, along, 1, -1, fill=identity)
        return (slicing.flip(totals, along) if reverse else totals).astype(x.dtype)

    return translation


def _cumulative_product(x: Value, axis: int) -> Value:
    factors = moveaxis(x.astype(dtypes.widened(x.dtype)), axis, 0)
    ones = x.graph.ones(factors.shape[1:], factors.dtype)
    return moveaxis(scan(lambda total, each: (total * each,) * 2, ones, factors)[1], 0, axis)


TRANSLATIONS.update(
    CumSum=_running(reduce.cumulative_sum, 0), CumProd=_running(_cumulative_product, 1)
)
