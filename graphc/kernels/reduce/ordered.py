"""Batch-invariant reductions, whose order follows from a row's length alone.

The lanes take runs of elements in turn. Each combines its own from first to last, and then all do
so in a binary tree. A row gets that order whether it lies along memory or across it.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from graphc.ir.types import TensorType
from graphc.kernels.config import THREADS, ceil_div, power_of_two_above
from graphc.kernels.ordered import ordered_reduce
from graphc.ops.reduce import Prod, Reduce, Sum

RUN = 8  # elements
_RUNS_PER_LANE = 4


def lanes_for(length: int) -> int:
    return min(power_of_two_above(ceil_div(length, RUN * _RUNS_PER_LANE)), THREADS)


class OrderedReduce(Reduce):
    def reference(self, x: np.ndarray) -> Any:
        type_ = TensorType(x.shape, x.dtype)
        rows = x.reshape(dataclasses.astuple(self.reduce_shape(type_)))
        totals = ordered_reduce(getattr(np, self.combine), rows, 1)
        return totals.astype(x.dtype).reshape(self.infer(type_).extents)

    def __str__(self) -> str:
        return f"ordered {super().__str__()}"


class OrderedSum(OrderedReduce, Sum):
    pass


class OrderedProd(OrderedReduce, Prod):
    pass


def in_order(op: Reduce) -> Reduce:
    """Return the batch-invariant form of a reduction of floats. A maximum has no need of one."""
    if isinstance(op, Sum | Prod):
        return (OrderedSum if isinstance(op, Sum) else OrderedProd)(op.axis)
    return op
