"""Elementwise ops, with PyTorch's promotion of types."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from graphc.errors import Error
from graphc.frontends.torch.table import AtenCall, translates
from graphc.frontends.torch.tensors import as_dtype, traced
from graphc.ir import dtypes
from graphc.nn.activations import silu
from graphc.ops import elementwise as ew
from graphc.ops.core import Value
from graphc.ops.gelu import gelu, gelu_slope
from graphc.ops.movement import broadcast_to
from graphc.ops.passing import stop_gradient, where
from graphc.ops.reduce import wide_float


def promoted(call: AtenCall, *operands: Any) -> list[Value]:
    """Return operands in the result's type. Beside numbers or other types, that is widened."""
    is_uniform = all(isinstance(x, Value) and x.dtype == call.dtype for x in operands)
    dtype = call.dtype if is_uniform else dtypes.widened(call.dtype)
    return [call.operand(x, dtype) for x in operands]


def elementwise(names: str, function: Callable[..., Value]) -> None:
    """Enter a function of operands that are promoted to the result's type."""
    translates(names)(lambda *operands, call: function(*promoted(call, *operands)))


def composite(names: str) -> Callable[[Callable[..., Value]], None]:
    """Like `elementwise`, for a formula of several steps, which must round only once."""

    def enter(function: Callable[..., Value]) -> None:
        translates(names)(
            lambda *xs, call: function(*(call.operand(x, dtypes.widened(call.dtype)) for x in xs))
        )

    return enter


def _comparison(name: str, function: Callable[[Value, Value], Value]) -> None:
    def example(x: Any) -> Any:
        x = traced(x) if isinstance(x, fx.Node) else x
        return x.node.pytype() if isinstance(x, torch.SymInt | torch.SymFloat) else x

    @translates(f"{name} prims::{name}")
    def translation(a: Any, b: Any, *, call: AtenCall) -> Value:
        dtype = as_dtype(torch.result_type(*map(example, call.node.args)))
        return function(call.operand(a, dtype), call.operand(b, dtype))


def _sign(x: Value) -> Value:
    return x if x.dtype == dtypes.BOOL else where(x != x, 0, ew.sign(x))


def _truncated_remainder(a: Value, b: Value) -> Value:
    if a.dtype in dtypes.FLOATS:
        return ew.remainder(abs(a), abs(b)) * where(ew.signbit(a), -1, a.graph.ones((), a.dtype))
    rest = ew.remainder(a, b)
    return where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _truncated_quotient(a: Value, b: Value) -> Value:
    return ew.trunc(a / b) if a.dtype in dtypes.FLOATS else (a - _truncated_remainder(a, b)) // b


_ALIKE = """abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_or bitwise_xor ceil cos
    cosh erf exp expm1 floor hypot log log10 log1p log2 maximum minimum nextafter reciprocal
    remainder rsqrt sin sinh sqrt tan tanh trunc"""
for _name in _ALIKE.split():
    elementwise(f"{_name} prims::{_name}", getattr(ew, _name))
for _name in "copysign floor_divide logaddexp relu sigmoid".split():
    elementwise(_name, getattr(ew, _name))
for _name in "eq ne lt le gt ge".split():
    _comparison(_name, getattr(operator, _name))
for _name in "logical_and logical_not logical_or logical_xor".split():
    translates(_name)(getattr(ew, _name))
for _name in "isfinite isinf isnan signbit".split():
    translates(f"{_name} prims::{_name}")(getattr(ew, _name))
elementwise("mul prims::mul", ew.multiply)
elementwise("neg prims::neg", ew.negative)
elementwise("prims::add", ew.add)
elementwise("prims::sub", ew.subtract)
elementwise("round.default prims::round", ew.round)
elementwise("sign sgn prims::sign", _sign)
elementwise("fmod prims::fmod", _truncated_remainder)
elementwise("bitwise_not prims::bitwise_not", ew.bitwise_invert)
elementwise("bitwise_left_shift __lshift__ prims::shift_left", ew.bitwise_left_shift)
elementwise("bitwise_right_shift __rshift__ prims::shift_right_arithmetic", ew.bitwise_right_shift)
elementwise("fmax prims::fmax", lambda a, b: where((a >= b) | (b != b), a, b))
elementwise("fmin prims::fmin", lambda a, b: where((a <= b) | (b != b), a, b))
elementwise("ldexp", lambda x, exponent: x * 2**exponent)
elementwise("angle", lambda x: where(x != x, x, (x < 0).astype(x.dtype) * math.pi))
elementwise("exp2 prims::exp2", lambda x: 2**x)
elementwise(
    "prims::div", lambda a, b: a / b if a.dtype in dtypes.FLOATS else _truncated_quotient(a, b)
)
translates("silu")(lambda x: silu(x))
translates("gelu")(lambda x, *, approximate: gelu(x, approximate))


def _scaled(call: AtenCall, a: Any, b: Any, alpha: Any) -> list[Value]:
    if not isinstance(alpha, Value) and alpha == 1:
        return promoted(call, a, b)
    a, b, alpha = promoted(call, a, b, alpha)
    return [a, b * alpha]


@translates("add")
def add(a: Any, b: Any, alpha: Any = 1, *, call: AtenCall) -> Value:
    return ew.add(*_scaled(call, a, b, alpha))


@translates("sub")
def subtract(a: Any, b: Any, alpha: Any = 1, *, call: AtenCall) -> Value:
    return ew.subtract(*_scaled(call, a, b, alpha))


@translates("rsub")
def subtract_from(a: Any, b: Any, alpha: Any = 1, *, call: AtenCall) -> Value:
    return ew.subtract(*_scaled(call, b, a, alpha))


@translates("div")
def divide(a: Any, b: Any, *, call: AtenCall, rounding_mode: str | None = None) -> Value:
    functions = {None: ew.divide, "floor": ew.floor_divide, "trunc": _truncated_quotient}
    return functions[rounding_mode](*promoted(call, a, b))


@translates("pow prims::pow")
def power(base: Any, exponent: Any, *, call: AtenCall) -> Value:
    x, y = promoted(call, base, exponent)
    cheaper: dict[Any, Callable[[Value], Value]] = {
        1: lambda x: x,
        2: lambda x: x * x,
        3: lambda x: x * x * x,
        0.5: ew.sqrt,
        -0.5: ew.rsqrt,
        -1: ew.reciprocal,
    }
    if x.dtype in dtypes.FLOATS and not isinstance(exponent, Value) and exponent in cheaper:
        return cheaper[exponent](x)
    return x**y


@translates("clamp")
def clamp(x: Value, low: Any, high: Any, *, call: AtenCall) -> Value:
    """Selects, so that x keeps its whole gradient at a bound."""
    x = x.astype(call.dtype)
    for bound, is_beyond in ((low, operator.lt), (high, operator.gt)):
        if bound is not None:
            bound = call.operand(bound, call.dtype)
            x = where(is_beyond(x, bound) | (bound != bound), bound, x)
    return x


translates("clamp_min")(lambda x, low, *, call: clamp(x, low, None, call=call))
translates("clamp_max")(lambda x, high, *, call: clamp(x, None, high, call=call))


@translates("hardtanh")
def hardtanh(x: Value, low: Any, high: Any, *, call: AtenCall) -> Value:
    low, high = call.operand(low, x.dtype), call.operand(high, x.dtype)
    return where(x <= low, low, where(x >= high, high, x))


@translates("where.self prims::where")
def choose(condition: Value, a: Any, b: Any, *, call: AtenCall) -> Value:
    return where(condition, call.operand(a, call.dtype), call.operand(b, call.dtype))


@translates("masked_fill")
def masked_fill(x: Value, mask: Value, fill: Any, *, call: AtenCall) -> Value:
    return choose(mask, fill, x, call=call)


@translates("_to_copy clone lift_fresh_copy prims::convert_element_type prims::clone")
@translates("alias lift_fresh prims::view_of")
def same_numbers(x: Value, *_: Any) -> Value:
    return x


translates("detach")(lambda x: stop_gradient(x))


@translates("copy")
def copy(destination: Value, source: Value, _: bool) -> Value:
    return broadcast_to(source, destination.shape)


@translates("view.dtype")
def reinterpret(x: Value, dtype: torch.dtype) -> Value:
    if as_dtype(dtype) != x.dtype:
        raise Error("graphc cannot read one type's bits as another's")
    return x


@translates("gelu_backward")
def gelu_backward(grad: Value, x: Value, *, approximate: str) -> Value:
    return wide_float(grad) * gelu_slope(wide_float(x), approximate)


@translates("threshold_backward")
def threshold_backward(grad: Value, x: Value, threshold: Any) -> Value:
    return where(x <= threshold, 0, grad)


@composite("silu_backward")
def _silu_backward(grad: Value, x: Value) -> Value:
    gate = ew.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))
