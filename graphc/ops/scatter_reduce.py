"""Scatters that take the maximum, minimum or product of all that meets in one place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import unknown
from graphc.ir import dtypes
from graphc.ir.types import as_axis
from graphc.ops import elementwise
from graphc.ops.core import Value
from graphc.ops.creation import ones_like, zeros_like
from graphc.ops.indexing import (
    Scatter,
    as_checked_index,
    scatter_checked,
    scatter_operands,
    take_checked,
)
from graphc.ops.operation import operation
from graphc.ops.passing import where

_REDUCTIONS = "maximum", "minimum", "multiply"


@dataclass(frozen=True)
class ScatterReduce(Scatter):
    """A `Scatter` that neither adds nor sets. `function` is in NumPy and math.cuh."""

    name, is_linear = "scatter_reduce", False
    function: str

    @property
    def reduction(self) -> str:
        return self.function

    @property
    def arguments(self) -> dict[str, Any]:
        return {"axis": self.axis, "reduction": self.function}

    def reference(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        result = x.astype(updates.dtype)
        getattr(np, self.function).at(result, (*[slice(None)] * self.axis, indices), updates)
        return result.astype(x.dtype, copy=False)

    def vjp(
        self, slot: int, grad: Value, out: Value, x: Value, indices: Value, updates: Value
    ) -> Value:
        def taken(whole: Value) -> Value:
            return take_checked(whole, indices, self.axis) if slot else whole

        def total(of_x: Value, of_updates: Value) -> Value:
            terms = (each.astype(updates.dtype) for each in (of_x, of_updates))
            return x.graph.apply(Scatter(self.axis, True), next(terms), indices, next(terms))

        own, grad = updates if slot else x, taken(grad).astype(updates.dtype)
        if self.function != "multiply":
            is_extreme = x == out, updates == take_checked(out, indices, self.axis)
            share = grad / elementwise.maximum(taken(total(*is_extreme)), 1)
            if slot:
                return where(is_extreme[1], share, 0).astype(own.dtype)
            is_untouched = total(zeros_like(x), ones_like(updates)) == 0  # a NaN equals nothing
            return where(is_extreme[0] | is_untouched, share, 0).astype(own.dtype)
        # The product of the others, as for `prod`: a lone other zero stays a factor.
        factors = x.astype(updates.dtype), updates
        nonzero = [where(each == 0, 1, each) for each in factors]
        zeros = [where(each == 0, each, 0) for each in factors]
        other_zeros = taken(total(x == 0, updates == 0)) - (own == 0)
        lone_zero = taken(total(*zeros)) - zeros[bool(slot)]
        factor = where(other_zeros == 0, 1, where(other_zeros == 1, lone_zero, 0))
        others = taken(x.graph.apply(self, nonzero[0], indices, nonzero[1])) / nonzero[bool(slot)]
        return (grad * factor * others).astype(own.dtype)


def scattered(x: Value, indices: Value, updates: Any, axis: int, function: str | None) -> Value:
    """Scatter at in-range indices, joining by any of the functions or by none."""
    if function is None or function == "add":
        return scatter_checked(x, indices, updates, axis, adds=bool(function))
    operands = scatter_operands(x, indices, updates, axis, dtypes.widened(x.dtype))
    return x.graph.apply(ScatterReduce(axis, False, function), x, *operands)


@operation
def scatter_reduce(x: Value, indices: Any, updates: Any, reduction: str, axis: int = 0) -> Value:
    """x with the `maximum`, `minimum` or product (`multiply`) of its slices and their updates."""
    if reduction not in _REDUCTIONS:
        raise unknown("reduction", reduction, _REDUCTIONS)
    axis = as_axis(axis, x.ndim)
    return scattered(x, as_checked_index(indices, x, x.shape[axis]), updates, axis, reduction)
