"""Liveness of elements: which of a padded value's may be nonzero, and which reach a result.

A kernel skips the tiles that hold no live element, and leaves garbage there. So a sum may skip
zeros, but where it does not, they are live and their producer must write them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from graphc.dynamic.limits import UNLIMITED, Limit, Limits, moved, same_axes, union
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ir.types import TensorType
from graphc.ops.dynamic import IsLive, RunTimeSize
from graphc.ops.movement import Broadcast, Transpose
from graphc.ops.passing import Cast, Where
from graphc.ops.reduce import Reduce
from graphc.ops.slicing import Concat, Narrow, Overlay
from graphc.ops.tuples import GetTupleElement
from graphc.ops.windows import Slide


class Liveness:
    """Limits on each node's offsets. A tuple's are those of the elements taken from it."""

    def __init__(self, computation: Computation, outputs: Sequence[Limits]) -> None:
        dag = self.dag = computation.dag
        self.nonzero: dict[int, Limits] = {}
        for node in computation.live_nodes():
            self.nonzero[node] = nonzero(dag[node].op, self, node)

        self.live: dict[int, Limits] = {}
        self.elements: dict[int, list[int]] = {}
        for number, node in enumerate(computation.results):
            self._add(node, outputs[number] if number < len(outputs) else UNLIMITED)
        for node in reversed(computation.live_nodes()):
            if isinstance(dag[node].op, GetTupleElement):
                self.elements.setdefault(dag.operands(node)[0], []).append(node)
            found = live_operands(dag[node].op, self, node)
            for slot, operand in enumerate(dag.operands(node)):
                self._add(operand, found.get(slot, UNLIMITED))

    def extents(self, node: int) -> tuple[int, ...]:
        return self.dag[node].type.extents

    def of_writes(self, nodes: Iterable[int]) -> Limits:
        """Return the limits of what is live in any of some arrays of one size."""
        return union([self.live.get(node, UNLIMITED) for node in nodes] or [UNLIMITED])

    def _add(self, node: int, limits: Limits) -> None:
        self.live[node] = union([self.live.get(node, limits), limits])


@functools.singledispatch
def kept_axes(op: Op, x: TensorType) -> Mapping[int, int] | None:
    """For a view, map each axis whose index it keeps to the operand's. None for other ops."""
    return None


@kept_axes.register
def _transposed(op: Transpose, x: TensorType) -> Mapping[int, int]:
    return dict(enumerate(op.axes))


@kept_axes.register
def _broadcast(op: Broadcast, x: TensorType) -> Mapping[int, int]:
    return same_axes(axis for axis, extent in enumerate(x.shape) if extent == op.shape[axis])


@kept_axes.register
def _sliced(op: Narrow | Overlay | Concat, x: TensorType) -> Mapping[int, int]:
    is_front = not isinstance(op, Concat) and (op.start, op.step) == (0, 1)
    return same_axes(axis for axis in range(len(x.shape)) if is_front or axis != op.axis)


@kept_axes.register
def _windows(op: Slide, x: TensorType) -> Mapping[int, int]:
    return {0: 0}


@functools.singledispatch
def nonzero(op: Op, facts: Liveness, node: int) -> Limits:
    """Return limits beyond which the node is zero, or false."""
    operands = facts.dag.operands(node)
    if op.keeps_bytes or isinstance(op, Cast):
        return facts.nonzero[operands[0]]
    if op.is_elementwise and op.name in ("logical_and", "bitwise_and"):
        return facts.nonzero[operands[0]] | facts.nonzero[operands[1]]
    sets = []
    for x in (x for x in operands if not _is_zero(facts, x)):
        if not facts.nonzero[x] or (axes := kept_axes(op, facts.dag[x].type)) is None:
            return UNLIMITED
        forward = {own: axis for axis, own in axes.items()}
        sets.append(moved(facts.nonzero[x], facts.extents(x), facts.extents(node), forward))
    return union(sets or [UNLIMITED])


@nonzero.register
def _mask_digits(op: IsLive, facts: Liveness, node: int) -> Limits:
    size = facts.dag[facts.dag.operands(node)[0]].op
    if not isinstance(size, RunTimeSize):
        return UNLIMITED
    return frozenset([Limit(size.size * op.stride, op.capacity * op.stride)])


@nonzero.register
def _selected(op: Where, facts: Liveness, node: int) -> Limits:
    condition, chosen, other = facts.dag.operands(node)
    own = facts.nonzero[condition] | facts.nonzero[chosen]
    return own if _is_zero(facts, other) else union([own, facts.nonzero[other]])


@functools.singledispatch
def live_operands(op: Op, facts: Liveness, node: int) -> Mapping[int, Limits]:
    """Return, by slot, the limits of the operands' elements that the node's live ones need."""
    live, found = facts.live[node], {}
    for slot, x in enumerate(facts.dag.operands(node) if live else ()):
        if op.keeps_bytes or (op.is_elementwise and facts.extents(x) == facts.extents(node)):
            found[slot] = live
        elif (axes := kept_axes(op, facts.dag[x].type)) is not None:
            found[slot] = moved(live, facts.extents(node), facts.extents(x), axes)
    return found


@live_operands.register
def _choices(op: Where, facts: Liveness, node: int) -> Mapping[int, Limits]:
    live, condition = facts.live[node], facts.dag.operands(node)[0]
    return {0: live, 1: live | facts.nonzero[condition], 2: live}


@live_operands.register
def _terms(op: Reduce, facts: Liveness, node: int) -> Mapping[int, Limits]:
    shape = op.reduce_shape(facts.dag[facts.dag.operands(node)[0]].type)
    totals, terms = ((shape.outer, length, shape.inner) for length in (1, shape.length))
    return {0: moved(facts.live[node], totals, terms, same_axes((0, 2)))}


def _is_zero(facts: Liveness, node: int) -> bool:
    return bool(facts.dag[node].op.uniform_value == 0)
