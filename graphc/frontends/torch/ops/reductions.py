"""Reductions, and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphc.frontends.axes import moments, positions
from graphc.frontends.torch.ops.shapes import at_least_1d
from graphc.frontends.torch.table import AtenCall, translates
from graphc.ir import dtypes
from graphc.ir.types import as_axes, as_axis, product
from graphc.nn.activations import logsumexp
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.elementwise import logaddexp, maximum, minimum, relu
from graphc.ops.indexing import take_along_checked
from graphc.ops.passing import stop_gradient, where
from graphc.ops.running import cumulative_prod, prefix_scan


def reduced_axes(x: Value, axes: Any) -> tuple[int, ...]:
    """To PyTorch, no axes are all axes."""
    return as_axes(None if axes in (None, []) or not x.ndim else axes, x.ndim)


def _reduction(names: str, function: Callable[[Value, Any], Value], casts: bool = False) -> None:
    @translates(names)
    def translation(x: Value, axes: Any = None, *_: Any, call: AtenCall) -> Value:
        x = x.astype(call.dtype) if casts else x
        return function(x, reduced_axes(x, axes)).reshape(call.shape)


_reduction("sum", reduce.sum, casts=True)
_reduction("prod.default prod.dim_int", reduce.prod, casts=True)
_reduction("mean", reduce.mean, casts=True)
_reduction("nansum", lambda x, axes: reduce.sum(where(x != x, 0, x), axes))
_reduction("amax max.default", reduce.max)
_reduction("amin min.default", reduce.min)
_reduction("logsumexp", logsumexp)
_reduction("count_nonzero", reduce.count_nonzero)
for _name, _function in {
    "sum": reduce.sum,
    "prod": reduce.prod,
    "amax": reduce.max,
    "amin": reduce.min,
}.items():
    translates(f"prims::{_name}")(lambda x, axes, function=_function: function(x, axes))


def _truth(name: str, function: Callable[[Value, Any], Value]) -> None:
    @translates(name)
    def translation(x: Value, axes: Any = None, *_: Any, call: AtenCall) -> Value:
        return function(x, axes if x.ndim else None).reshape(call.shape)


_truth("any", reduce.any)
_truth("all", reduce.all)


def _extremes(name: str, index_of: Callable[..., Value]) -> None:
    @translates(f"arg{name}")
    def index(x: Value, axis: int | None, _: bool, *, call: AtenCall) -> Value:
        return index_of(at_least_1d(x), axis).reshape(call.shape)

    @translates(f"{name}.dim")
    def value_and_index(x: Value, axis: int, _: bool, *, call: AtenCall) -> list[Value]:
        axis = as_axis(axis, (x := at_least_1d(x)).ndim)
        first = index_of(x, axis, keepdims=True)
        # Of equal elements, only the one that is named gets a gradient.
        is_gathered = call.options.differentiates
        value = (
            take_along_checked(x, first, axis) if is_gathered else getattr(reduce, name)(x, axis)
        )
        return [value.reshape(call.shape), first.reshape(call.shape)]


_extremes("max", reduce.argmax)
_extremes("min", reduce.argmin)


@translates("var_mean.correction")
def variance_and_mean(
    x: Value, axes: Any, *, correction: Any, call: AtenCall, keepdim: bool = False
) -> list[Value]:
    mean, variance = moments(x, axes := reduced_axes(x, axes))
    if correction != 0:
        count = call.operand(product([x.shape[axis] for axis in axes]), variance.dtype)
        variance = variance * count / relu(count - (1 if correction is None else correction))
    return [variance.reshape(call.shape), mean.reshape(call.shape)]


@translates("var.correction")
def variance(x: Value, axes: Any, *, correction: Any, call: AtenCall, keepdim: bool) -> Value:
    return variance_and_mean(x, axes, correction=correction, call=call)[0]


@translates("linalg_vector_norm")
def vector_norm(x: Value, order: float, axes: Any, _: bool, *, call: AtenCall) -> Value:
    x = x.astype(call.dtype)
    return reduce.vector_norm(x, reduced_axes(x, axes), ord=order).reshape(call.shape)


def _running(name: str, function: Callable[[Value, int], Value]) -> None:
    @translates(name)
    def translation(x: Value, axis: int, *, call: AtenCall) -> Value:
        x = at_least_1d(x.astype(call.dtype))
        return function(x, as_axis(axis, x.ndim)).reshape(call.shape)


_running("cumsum", reduce.cumulative_sum)
_running("cumprod", cumulative_prod)
# In float64, since PyTorch's gradient takes differences of its results, and exponentiates those.
_running("logcumsumexp", lambda x, n: prefix_scan(logaddexp, -math.inf, x.astype("float64"), n))


def _running_extreme(name: str, join: Callable[[Value, Value], Value], identity: int) -> None:
    @translates(name)
    def translation(x: Value, axis: int, *, call: AtenCall) -> list[Value]:
        axis = as_axis(axis, (x := at_least_1d(x)).ndim)
        so_far = prefix_scan(join, dtypes.extremes(x.dtype)[identity], stop_gradient(x), axis)
        latest = prefix_scan(
            maximum, 0, where((x == so_far) | (x != x), positions(x, axis), 0), axis
        )
        return [each.reshape(call.shape) for each in (take_along_checked(x, latest, axis), latest)]


_running_extreme("cummax", maximum, 0)
_running_extreme("cummin", minimum, 1)
