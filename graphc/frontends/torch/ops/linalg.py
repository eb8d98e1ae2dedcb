"""Matrix products, and distances between rows."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_lowercase
from typing import Any

import numpy as np

from graphc.frontends.torch.ops.pullback import pullback
from graphc.frontends.torch.table import translates
from graphc.ir import dtypes
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.einsum import einsum
from graphc.ops.indexing import take
from graphc.ops.linalg import matmul


@translates("mm.default bmm.default mv dot vdot matmul")
def product(a: Value, b: Value) -> Value:
    return matmul(a, b)


@translates("linear")
def linear(x: Value, weight: Value, bias: Value | None) -> Value:
    return matmul(x, weight.T) if bias is None else matmul(x, weight.T) + bias


def _sum(c: Value, term: Value, beta: Any, alpha: Any) -> Value:
    """Return beta c + alpha term. With a beta of 0, not even a NaN in c counts."""

    def scaled(x: Value, factor: Any) -> Value:
        return x if factor == 1 else x.astype(dtypes.widened(x.dtype)) * factor

    return scaled(term, alpha) if beta == 0 else scaled(term, alpha) + scaled(c, beta)


@translates("addmm.default baddbmm.default addmv")
def add_product(c: Value, a: Value, b: Value, *, beta: Any, alpha: Any) -> Value:
    return _sum(c, matmul(a, b), beta, alpha)


@translates("addbmm")
def add_products(c: Value, a: Value, b: Value, *, beta: Any, alpha: Any) -> Value:
    return _sum(c, reduce.sum(matmul(a, b), 0), beta, alpha)


@translates("_cdist_forward")
def distances(a: Value, b: Value, order: float, *_: Any) -> Value:
    return reduce.vector_norm(a[..., :, None, :] - b[..., None, :, :], -1, ord=order)


@translates("_cdist_backward")
def distances_backward(grad: Value, a: Value, b: Value, order: float, _: Value) -> Value | None:
    return pullback(lambda x: distances(x, b, order), a, grad)


@translates("_pdist_forward")
def pairwise_distances(x: Value, order: float) -> Value:
    first, second = np.triu_indices(int(x.shape[0]), 1)
    return reduce.vector_norm(take(x, first, 0) - take(x, second, 0), -1, ord=order)


@translates("_pdist_backward")
def pairwise_distances_backward(grad: Value, x: Value, order: float, _: Value) -> Value | None:
    return pullback(lambda x: pairwise_distances(x, order), x, grad)


@translates("_trilinear")
def trilinear(a: Value, b: Value, c: Value, *axes: Any) -> Value:
    """Each operand comes with the axes that it lacks. Then come those that are summed."""
    *lacking, summed, _ = axes

    def labels(without: Sequence[int]) -> str:
        return "".join(ascii_lowercase[n] for n in range(a.ndim + len(axes[0])) if n not in without)

    return einsum(f"{','.join(map(labels, lacking))}->{labels(summed)}", a, b, c)
