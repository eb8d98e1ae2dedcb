"""`Gemm` and `Einsum`."""

from __future__ import annotations

from graphc.frontends.onnx.table import translates
from graphc.ir import dtypes
from graphc.ops.core import Value
from graphc.ops.einsum import einsum
from graphc.ops.linalg import matmul


@translates("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        if factor == 1:
            return x
        return (x if x.dtype in dtypes.FLOATS else x.astype(dtypes.FLOAT64)) * factor

    y = scaled(matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b), alpha)
    return (y if c is None or beta == 0 else y + scaled(c, beta)).astype(a.dtype)


@translates("Einsum")
def einstein_sum(*operands: Value, equation: str) -> Value:
    return einsum(equation, *operands)
