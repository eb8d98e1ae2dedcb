"""PyTorch's backward ops, as our VJPs of their forward ops."""

from __future__ import annotations

from collections.abc import Callable

from graphc.autodiff.remat import RematBarrier
from graphc.autodiff.reverse import transposed
from graphc.autodiff.zeros import KnownZeros
from graphc.ops.core import Value


def pullback(function: Callable[[Value], Value], x: Value, grad: Value) -> Value | None:
    """Return the gradient of x, given that of `function(x)`."""
    own = x.graph.apply(RematBarrier(), x)  # so that other uses of x stay out of it
    result = function(own)
    return transposed(
        KnownZeros(x.graph), result, own, grad.astype(result.dtype), range(own.node + 1)
    )
