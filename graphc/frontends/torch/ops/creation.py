"""Tensors that are made from numbers alone."""

from __future__ import annotations

from typing import Any

from graphc.frontends.torch.table import AtenCall, translates
from graphc.ir import dtypes
from graphc.ops.core import Value
from graphc.ops.movement import broadcast_to


def _filled(call: AtenCall, number: Any) -> Value:
    if isinstance(number, Value):
        return broadcast_to(number.astype(call.dtype), call.shape)
    if isinstance(number, float) and call.dtype in dtypes.INTEGERS:
        number = int(number)
    return call.graph.full(
        call.shape, bool(number) if call.dtype == dtypes.BOOL else number, call.dtype
    )


@translates("zeros zeros_like new_zeros _efficientzerotensor")
@translates("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
@translates("prims::empty_strided prims::empty_permuted")
def zeros(*_: Any, call: AtenCall, requires_grad: bool = False) -> Value:
    return _filled(call, 0)


translates("ones ones_like new_ones")(lambda *_, call: _filled(call, 1))
translates("scalar_tensor")(lambda number, *, call: _filled(call, number))
translates("full.default full_like new_full fill")(lambda *xs, call: _filled(call, xs[-1]))


@translates("arange")
def arange(*bounds: Any, call: AtenCall) -> Value:
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    return _progression(call, start, step)


@translates("prims::iota")
def iota(_: Any, *, call: AtenCall, start: Any, step: Any, requires_grad: bool) -> Value:
    return _progression(call, start, step)


def _progression(call: AtenCall, start: Any, step: Any) -> Value:
    numbers = call.graph.arange(call.shape[0])
    is_whole = not any(isinstance(x, float | Value) for x in (start, step))
    if is_whole and (start, step) == (0, 1):
        return numbers
    dtype = dtypes.INT64 if is_whole else dtypes.FLOAT64
    return numbers.astype(dtype) * call.operand(step, dtype) + call.operand(start, dtype)


@translates("eye")
def eye(*_: Any, call: AtenCall) -> Value:
    rows, columns = call.shape
    return call.graph.eye(rows, columns, dtype=call.dtype)
