"""One thread's share of a scan's step, as scalar expressions over its registers.

Tracing is also the test of independence: it fails where a thread would read a carry's element that
another thread holds.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

from graphc.codegen import spelling
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.index import Guard, Index, flatten
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import (
    Call,
    Coordinate,
    Given,
    Literal,
    Load,
    Scalar,
    Shuffle,
    subexpressions,
    walk,
)
from graphc.ir.trace import Tracer
from graphc.ir.types import with_axis
from graphc.kernels.config import WARP
from graphc.loops.op import FIRST, STEP, LoopBody, PartialSum, Sliced
from graphc.loops.row_layout import LANE, MOST_ELEMENTS, Position, RowLayout
from graphc.ops.linalg import MatMul
from graphc.ops.reduce import Reduce

POSITION = "position"  # of the step
_MOST_INSTRUCTIONS = 6000  # in a thread's step, which is unrolled whole
_DEEPEST = 100  # nodes, each of which takes seven frames of the stack
_MOST_WORDS = 200  # of a thread's registers
_MEMORY_COST = 3  # of a load, a store or a shuffle, with its address


class _DoesNotSplit(Exception):
    """The step cannot be computed with this layout."""


@dataclass(frozen=True)
class HeldArray:
    """An array of which each thread has the elements at `offsets` in registers."""

    name: str
    dtype: DType
    offsets: tuple[Index, ...]
    replicas: tuple[Index, ...]


@dataclass(frozen=True)
class StackedY:
    """A thread's elements of one y. Of all that have them, that with `replicas` 0 writes."""

    count: int
    values: dict[Index, Scalar]
    replicas: tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class RowStep:
    """`carries` and `nexts` are by key. `slices` are loaded early, and `recomputed` never."""

    body: LoopBody
    tracer: Tracer
    carries: dict[str, HeldArray]
    nexts: dict[str, list[Scalar]]
    stores: list[StackedY]
    slices: dict[str, Load]

    @property
    def roots(self) -> list[Scalar]:
        stored = (value for store in self.stores for value in store.values.values())
        return [*itertools.chain(*self.nexts.values()), *stored]

    @functools.cached_property
    def instructions(self) -> int:
        dag, origins = self.tracer.dag, self.tracer.origins
        costs = (
            _MEMORY_COST if isinstance(x, Load | Shuffle) else dag[origins[x]].op.cost or 1
            for x in walk(self.roots)
            if POSITION in x.variables and not isinstance(x, Given)
            if isinstance(x, Load) or x in origins
        )
        accesses = len(self.slices) + sum(len(store.values) for store in self.stores)
        return sum(costs) + _MEMORY_COST * accesses + 1

    @functools.cached_property
    def held_words(self) -> int:
        """The registers that last from step to step: carries, and what no step changes."""
        changing = [x for x in walk(self.roots) if POSITION in x.variables]
        parts = {part for x in changing for part in subexpressions(x)}
        fixed = [x for x in parts if POSITION not in x.variables and not isinstance(x, Literal)]
        held = sum(len(each.offsets) * _words(each.dtype) for each in self.carries.values())
        return held + sum(_words(x.dtype) for x in fixed)

    @property
    def slice_words(self) -> int:
        return sum(_words(load.dtype) for load in self.slices.values())

    @property
    def bytes_moved(self) -> int:
        dag = self.tracer.dag
        nodes = (*self.body.computation.outputs, *{load.node for load in self.slices.values()})
        return sum(dag[node].type.nbytes for node in nodes)


def can_be_traced(op: Op) -> bool:
    has_rule = op.kind is not Kind.ANCHOR and type(op).lower is not Op.lower
    return has_rule or isinstance(op, Reduce | MatMul | PartialSum)


def trace_step(
    body: LoopBody, layout: RowLayout, earlier: dict[str, HeldArray] | None = None
) -> RowStep | None:
    """Trace a step, if `layout` allows. The slices in `earlier` are another loop's carries."""
    try:
        step = _RowTracer(body, layout, earlier or {}).step()
    except _DoesNotSplit:
        return None
    return step if step.held_words + step.slice_words <= _MOST_WORDS else None


class _RowTracer(Tracer):
    def __init__(self, body: LoopBody, layout: RowLayout, earlier: dict[str, HeldArray]) -> None:
        super().__init__(body.computation.dag, set(body.leaves.values()))
        self.body, self.layout, self.depth = body, layout, 0
        # Two values at least, so that a loop of one step still has the variable.
        self.position = Index.variable(POSITION, max(body.steps, 2))
        self.slices: dict[str, Load] = {}
        self.registers: dict[int, dict[Index, Scalar]] = {}
        self.carries, taken = dict[str, HeldArray](), set[str]()
        for key, type_ in body.carries.items():
            offsets = (flatten(each, type_.extents) for each in self._own(type_.extents))
            name, replicas = spelling.unique_name(key, "own", taken), layout.replicas(type_.extents)
            self.carries[key] = HeldArray(name, type_.dtype, tuple(offsets), tuple(replicas))
        for struct, arrays in (("state", self.carries), ("slices.state", earlier)):
            for key, held in arrays.items():
                self.registers[body.leaves.get(key, -1)] = {
                    offset: Given(held.dtype, f"{struct}.{held.name}[{n}]", self._at(offset), False)
                    for n, offset in enumerate(held.offsets)
                }
        if STEP in body.leaves:
            first = Index.variable("first_step", 2**31 - body.steps) * (FIRST in body.keys)
            self.known[body.leaves[STEP]] = Coordinate(dtypes.INT32, self.position + first)

    def step(self) -> RowStep:
        computation, nexts = self.body.computation, {}
        for key, node in computation.updates.items():
            values = (self.read_at(node, offset) for offset in self.carries[key].offsets)
            nexts[key] = [_rounded(value, self.carries[key].dtype) for value in values]
        stores = [self._store(self.dag.operands(node)[0]) for node in computation.outputs]
        return RowStep(self.body, self, self.carries, nexts, stores, self.slices)

    def read(self, node: int, position: Position, guard: Guard = ()) -> Scalar:
        type_ = self.dag[node].type
        if node in self.registers:
            if (register := self.registers[node].get(flatten(position, type_.extents))) is None:
                raise _DoesNotSplit
            return register
        if isinstance(self.dag[node].op, Sliced):
            return self._slice(node, flatten(position, type_.extents), guard)
        return super().read(node, position, guard)

    def _at(self, offset: Index) -> Index:
        """Return an index that changes with whatever an element of a step does."""
        return offset + self.position * 2**40

    def _own(self, extents: tuple[int, ...]) -> list[Position]:
        if not 0 < self.layout.elements(extents) <= MOST_ELEMENTS:
            raise _DoesNotSplit
        return self.layout.positions(extents)

    def _slice(self, node: int, offset: Index, guard: Guard) -> Scalar:
        if (key := (node, offset, guard)) not in self._seen:
            op, type_ = self.dag[node].op, self.dag[node].type
            load = Load(type_.dtype, node, self.position * type_.count + offset, guard)
            self._seen[key] = load
            if next(subexpressions(load), None) is None:  # its address needs no data
                name = f"{spelling.identifier(op.attributes['key'])}_{len(self.slices)}"
                self.slices[name] = load
                self._seen[key] = Given(type_.dtype, f"slices.{name}", self._at(offset), False)
        return self._seen[key]

    def _compute(self, node: int, position: Position, guard: Guard) -> Scalar:
        op = self.dag[node].op
        self.depth += 1
        is_too_large = self.depth > _DEEPEST or len(self.origins) > _MOST_INSTRUCTIONS
        if is_too_large or not can_be_traced(op) or isinstance(op, PartialSum):
            raise _DoesNotSplit
        if isinstance(op, Reduce):
            scalar = self._reduce(node, op, position, guard)
        elif isinstance(op, MatMul):
            scalar = self._multiply(node, position, guard)
        else:
            scalar = super()._compute(node, position, guard)
        self.depth -= 1
        return scalar

    def _reduce(self, node: int, op: Reduce, position: Position, guard: Guard) -> Scalar:
        (operand,), layout = self.dag.operands(node), self.layout
        extents, dtype = self.dag[operand].type.extents, self.dag[node].type.dtype
        ranges = [[index] for index in position]
        # Lanes can join their terms only if they are all after the same result.
        indices = [*position, *(each.index for each in guard)]
        is_uniform = layout.lanes > 1 and all(LANE not in index.variables for index in indices)
        shared = [n for n in op.axis if is_uniform and extents[n] == layout.width][-1:]
        for n in op.axis:
            start, stride = (layout.axes[-1].start, layout.lanes) if n in shared else (Index(), 1)
            if extents[n] > MOST_ELEMENTS * stride or not extents[n]:
                raise _DoesNotSplit
            ranges[n] = [start + i for i in range(0, extents[n], stride)]
        terms = [self.read(operand, each, guard) for each in itertools.product(*ranges)]
        while len(terms) > 1:  # as a tree, whose additions do not wait for each other
            pairs = zip(terms[::2], terms[1::2], strict=False)
            joined = [self._of(node, Call(dtype, op.combine, pair)) for pair in pairs]
            terms = joined + terms[2 * len(joined) :]
        return self._all_reduce(node, terms[0], op.combine, 1, layout.lanes if shared else 1)

    def _all_reduce(self, node: int, value: Scalar, combine: str, first: int, end: int) -> Scalar:
        """Join the values of the lanes that differ in the bits from `first` up to `end`."""
        while first < end:
            other = Shuffle(value.dtype, "shuffle_xor", (value, Literal(dtypes.INT32, first)))
            value = self._of(node, Call(value.dtype, combine, (value, self._of(node, other))))
            first *= 2
        return value

    def _multiply(self, node: int, position: Position, guard: Guard) -> Scalar:
        (a, b), (*batch, row, column) = self.dag.operands(node), position
        dtype, depth = self.dag[node].type.dtype, self.dag[a].type.extents[-1]
        if not 0 < depth <= MOST_ELEMENTS or dtype not in dtypes.FLOATS:
            raise _DoesNotSplit
        total: Scalar = Literal(dtypes.widened(dtype), 0)
        for k in (Index(offset=k) for k in range(depth)):
            factors = (
                self.read(a, (*batch, row, k), guard),
                self.read(b, (*batch, k, column), guard),
            )
            total = self._of(node, Call(total.dtype, "multiply_add", (*factors, total)))
        return self._of(node, _rounded(total, dtype))

    def _store(self, node: int) -> StackedY:
        dag, layout = self.dag, self.layout
        count = dag[node].type.count
        while dag[node].op.keeps_bytes and not isinstance(dag[node].op, Sliced):
            (node,) = dag.operands(node)
        if isinstance(op := dag[node].op, PartialSum):
            return self._store_partial_sums(node, op.axis)
        extents = dag[node].type.extents
        values = {flatten(each, extents): self.read(node, each) for each in self._own(extents)}
        return StackedY(count, values, tuple(layout.replicas(extents)))

    def _store_partial_sums(self, node: int, axis: int) -> StackedY:
        """Each warp stores the sum of its own rows."""
        layout, type_, (operand,) = self.layout, self.dag[node].type, self.dag.operands(node)
        extents, values = self.dag[operand].type.extents, {}
        row, part = Index.variable("row", layout.row_count), Index.variable("part", layout.parts)
        ranges = [*extents[:axis], *layout.rows, *extents[axis + 1 :]]
        is_live = Given(dtypes.BOOL, "is_live", row, False)
        if layout.row_axes(tuple(ranges)) != list(range(axis, axis + len(layout.rows))):
            raise _DoesNotSplit
        for each in self._own(tuple(ranges)):
            position = (*each[:axis], row, *each[axis + len(layout.rows) :])
            term = self.read(operand, position)
            if layout.row_count % layout.rows_of_a_warp:
                term = Call(type_.dtype, "?", (is_live, term, Literal(type_.dtype, 0)))
            offset = flatten(with_axis(position, axis, part), type_.extents)
            values[offset] = self._all_reduce(node, term, "add", layout.lanes, WARP)
        first = Index.variable("row_in_warp", layout.rows_of_a_warp)
        return StackedY(type_.count, values, (*layout.replicas(tuple(ranges)), first))

    def _of(self, node: int, scalar: Scalar) -> Scalar:
        self.origins.setdefault(scalar, node)
        return scalar


def _rounded(value: Scalar, dtype: DType) -> Scalar:
    return Call(dtype, "cast", (value,), takes_type=True) if dtype in dtypes.HALVES else value


def _words(dtype: DType) -> int:
    return -(-dtype.itemsize // 4)
