"""Keeping images with their channels last.

A layer transposes its input, and transposes its result back. The second transpose sinks through
whatever follows, until it cancels the next layer's first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from graphc.ir.dag import Computation
from graphc.ir.op import Kind, Op
from graphc.ops import reduce
from graphc.ops.collective import Materialize
from graphc.ops.core import Builder, Value
from graphc.ops.creation import State
from graphc.ops.formula import Map
from graphc.ops.movement import Broadcast, Reshape, Transpose, broadcast_to, permute_dims, reshape
from graphc.ops.slicing import Concat, Narrow, Overlay
from graphc.ops.windows import Sliding
from graphc.passes.rewrite import rewrite
from graphc.passes.simplify import simplify


def sink_transposes(computation: Computation) -> Computation:
    return simplify(rewrite(computation, _Sinker()).finish())


class _Sinker:
    def __init__(self) -> None:
        self._images: set[Value] = set()  # whose order in memory is the one to keep
        self._settled: set[Value] = set()  # state and maps of it, which are updated in place

    def __call__(self, graph: Builder, op: Op, operands: Sequence[Value]) -> Value:
        turned = (
            x for x in operands if isinstance(x.op, Transpose) and x.operands[0] in self._images
        )
        is_settled = op.is_elementwise and not self._settled.isdisjoint(operands)
        leader = None if is_settled else next(turned, None)
        if leader is not None and (sunk := _sunk(op, leader, operands)) is not None:
            self._images.add(sunk[0])
            return permute_dims(*sunk)
        value = graph.apply(op, *operands)
        follows = op.kind is not Kind.ANCHOR and not self._images.isdisjoint(operands)
        if is_settled or isinstance(op, State):
            self._settled.add(value)
        elif follows or (isinstance(op, Sliding) and op.attributes.get("gives") != "weight"):
            self._images.add(value)
        return value


def _sunk(op: Op, leader: Value, operands: Sequence[Value]) -> tuple[Value, Sequence[int]] | None:
    """Apply the op in the order that `leader` has in memory. Return the axes that turn it back."""
    turn, (stored,) = leader.op, leader.operands
    assert isinstance(turn, Transpose)

    def applied(op: Op) -> tuple[Value, Sequence[int]]:
        unturned = (stored if x is leader else _permuted(x, turn.inverse) for x in operands)
        return leader.graph.apply(op, *unturned), turn.axes

    match op:
        case Map() if not (op.is_step_slice or isinstance(op, Materialize)):
            return applied(op)
        case Concat(axis) | Narrow(axis) | Overlay(axis):
            return applied(replace(op, axis=turn.axes[axis]))
        case Transpose(axes):
            return stored, [turn.axes[axis] for axis in axes]
        case reduce.Reduce(axes):
            return reduce.reduced(type(op), stored, [turn.axes[x] for x in axes], True), turn.axes
        case Reshape():
            return _reshaped(stored, turn.axes, op.infer(leader.type).extents)
    return None


def _permuted(x: Value, axes: Sequence[int]) -> Value:
    """Transpose x. A broadcast stays one, since its operand is small and often needs no moving."""
    source = x
    while isinstance(source.op, Broadcast):
        (source,) = source.operands
    if source is x:
        return permute_dims(x, axes)
    moved = [axis for axis in axes if source.shape[axis] != 1]
    small = permute_dims(source, axes)
    small = reshape(source, small.shape) if moved == sorted(moved) else small
    return broadcast_to(small, [x.shape[axis] for axis in axes])


def _reshaped(
    stored: Value, axes: Sequence[int], shape: Sequence[int]
) -> tuple[Value, Sequence[int]] | None:
    """Sink a transpose through a reshape, if the axes that merge are neighbours in memory too."""
    extents = stored.type.extents
    order = [axis for axis, extent in enumerate(extents) if extent != 1]
    pending, places = [axis for axis in axes if axis in order], []
    first, merged = 0, list[int]()
    for number, extent in enumerate(shape):
        if math.prod(shape[first:number]) == math.prod(extents[axis] for axis in merged):
            first, merged = (number, []) if extent != 1 else (first, merged)
        while math.prod(extents[axis] for axis in merged) < math.prod(shape[first : number + 1]):
            if merged and order.index(pending[0]) != order.index(merged[-1]) + 1:
                return None
            merged.append(pending.pop(0))
        places.append(merged[0] if merged else -1)
    axes = sorted(range(len(shape)), key=places.__getitem__)
    return reshape(stored, [shape[n] for n in axes]), list(map(axes.index, range(len(shape))))
