"""Giving attention's masks the form that its kernels read fastest."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from graphc.ir.op import Kind
from graphc.ops.attention import BIAS, SELECT
from graphc.ops.collective import materialize
from graphc.ops.core import Value
from graphc.ops.creation import Constant
from graphc.ops.indexing import Take
from graphc.ops.movement import Broadcast, Reshape, broadcast_to, reshape

_DEEPEST = 12  # maps and views behind a mask
_LARGEST_EVALUATED = 1 << 24  # elements


class MaskSimplifier:
    """Simplifies masks, and each only once, since a model's layers share them."""

    def __init__(self) -> None:
        self._distinct = functools.cache(self._distinct_part)
        self._bias = functools.cache(self._simplified_bias)

    def simplified(self, operands: Sequence[Value]) -> tuple[list[Value], bool]:
        """Return attention's operands, and whether the bias hides each query's later keys."""
        result = list(operands)
        result[BIAS], is_causal = self._bias(operands[BIAS])
        result[SELECT] = self._spread(operands[SELECT])
        return result, is_causal

    def _simplified_bias(self, bias: Value) -> tuple[Value, bool]:
        known = _evaluated(self._distinct(bias, _DEEPEST))
        if known is not None and known.shape[2:] == bias.shape[2:]:
            is_past = np.tri(*known.shape[2:], dtype=np.bool_)
            if ((known == -np.inf) | is_past).all():
                is_plain = not np.where(is_past, known, 0).any()
                return bias.graph.zeros(bias.shape, bias.dtype) if is_plain else bias, True
        return self._spread(bias), False

    def _spread(self, mask: Value) -> Value:
        """Store a mask that all the queries share, so that a kernel loads it and computes none."""
        distinct = self._distinct(mask, _DEEPEST)
        is_stored = distinct.shape[2] == 1 and distinct.op.kind is Kind.MAP
        return broadcast_to(materialize(distinct) if is_stored else distinct, mask.shape)

    def _distinct_part(self, x: Value, depth: int) -> Value:
        """Return x with size 1 along the axes where it is known to repeat."""
        op, graph = x.op, x.graph
        if (number := op.uniform_value) is not None:
            return graph.full((1,) * x.ndim, number, x.dtype)
        if isinstance(op, Constant):
            return graph.constant(_without_repeats(op.value), x.dtype)
        adds_axes = isinstance(op, Reshape) and _is_with_leading_ones(x, x.operands[0])
        is_plain_map = op.is_elementwise and not (op.keeps_bytes or op.is_step_slice)
        if not depth or not (adds_axes or is_plain_map or isinstance(op, Broadcast)):
            return x
        parts = [self._distinct(each, depth - 1) for each in x.operands]
        if is_plain_map:
            shape = np.broadcast_shapes(*(each.type.extents for each in parts))
            return graph.apply(op, *(broadcast_to(each, shape) for each in parts))
        return reshape(parts[0], (1,) * (x.ndim - parts[0].ndim) + parts[0].shape)


def gathers_each_score(x: Value, depth: int = _DEEPEST) -> bool:
    """Whether x takes all its elements by indices, whose loads would wait for each other."""
    if isinstance(x.op, Take) or not depth or x.op.kind not in (Kind.MAP, Kind.VIEW):
        return isinstance(x.op, Take) and x.type.count == x.operands[1].type.count
    whole = (each for each in x.operands if each.type.count == x.type.count)
    return any(gathers_each_score(each, depth - 1) for each in whole)


def _is_with_leading_ones(x: Value, source: Value) -> bool:
    return x.shape == (1,) * (x.ndim - source.ndim) + source.shape


def _without_repeats(array: np.ndarray) -> np.ndarray:
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    return array


def _evaluated(x: Value) -> np.ndarray | None:
    """Compute x on the host, if a few maps and views make it from constants."""
    dag, known = x.graph.dag, dict[int, np.ndarray]()
    nodes, pending = {x.node}, [x.node]
    while pending:
        op, type_, *_ = dag[node := pending.pop()]
        is_known = op.is_elementwise or op.kind is Kind.VIEW or isinstance(op, Constant)
        if not is_known or op.is_step_slice or type_.count > _LARGEST_EVALUATED:
            return None
        pending += (fresh := set(dag.operands(node)) - nodes)
        nodes |= fresh
        if len(nodes) > 4 * _DEEPEST:
            return None
    for node in sorted(nodes):
        operands = [known[each] for each in dag.operands(node)]
        if operands and not dag[node].op.can_fold(*operands):
            return None
        with np.errstate(all="ignore"):
            known[node] = dag[node].op.evaluate(*operands)
    return known[x.node]
