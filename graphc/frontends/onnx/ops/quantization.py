"""Linear quantization to 8- and 16-bit integers, whose matmuls and convolutions are exact."""

from __future__ import annotations

from typing import Any

from graphc.frontends.axes import along_axis
from graphc.frontends.onnx.ops.sliding import convolution
from graphc.frontends.onnx.table import translates
from graphc.frontends.onnx.tensors import as_dtype
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.types import as_axis
from graphc.ops import elementwise, slicing
from graphc.ops.core import Value
from graphc.ops.linalg import matmul
from graphc.ops.movement import repeat
from graphc.ops.reduce import wide_float


def _spread(setting: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Broadcast a per-tensor, per-axis or per-block scale or zero point against x."""
    if setting.size == 1:
        return setting.reshape(())
    axis = as_axis(axis, x.ndim)
    if block_size:
        return slicing.narrow(repeat(setting, block_size, axis), axis, 0, x.shape[axis])
    return along_axis(setting, axis, x) if setting.ndim == 1 else setting


def _centred(x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Any:
    wide = x.astype(dtypes.INT32)
    return wide if zero is None else wide - _spread(zero, x, axis, block_size)


def _saturated(steps: Value, zero: Any, dtype: DType) -> Value:
    whole = elementwise.round(wide_float(steps)) + zero
    return elementwise.clip(whole, *dtypes.extremes(dtype)).astype(dtype)


@translates("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    divided_in = as_dtype(precision) if precision else scale.dtype
    steps = x.astype(divided_in) / _spread(scale, x, axis, block_size).astype(divided_in)
    if zero is None:
        return _saturated(steps, 0, as_dtype(output_dtype) if output_dtype else dtypes.UINT8)
    return _saturated(steps, _spread(zero, x, axis, block_size), zero.dtype)


@translates("DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    y = _centred(x, zero, axis, block_size) * wide_float(_spread(scale, x, axis, block_size))
    return y.astype(as_dtype(output_dtype) if output_dtype else scale.dtype)


@translates("MatMulInteger")
def integer_matmul(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@translates("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = integer_matmul(a, b, a_zero, b_zero)
    scale = wide_float(_spread(a_scale, a, -2)) * _spread(b_scale, b, -1) / _spread(y_scale, y, -2)
    return _saturated(y * scale, _spread(y_zero, y, -2), y_zero.dtype)


@translates("ConvInteger")
def integer_convolution(
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    """Convolve integers in float64, where these sums are exact: convolutions take only floats."""
    operands = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    y = convolution(*(each.astype(dtypes.FLOAT64) for each in operands), **attributes)
    return y.astype(dtypes.INT32)


@translates("QLinearConv")
def quantized_convolution(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    y = integer_convolution(x, weight, x_zero, weight_zero, bias=bias, **attributes)
    scale = _spread(x_scale * weight_scale / y_scale, y, 1)
    return _saturated(y * scale, y_zero.reshape(()), y_zero.dtype)
