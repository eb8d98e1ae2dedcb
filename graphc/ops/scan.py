"""`scan` and its ops. A scan's body lies in the same graph as everything else.

`ScanStep` and `Carry` are the loop's variables, and `Scan` binds them. Whatever depends on them is
the body. So the passes work on bodies like on any other nodes, and what a body merely uses, such as
a weight or a function of weights, is outside the loop from the start.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphc import trees
from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.assumptions import assume_at_most
from graphc.ir.dims import Dim, Size, may_equal
from graphc.ir.dtypes import DType
from graphc.ir.host import as_numbers
from graphc.ir.op import Kind, Op
from graphc.ir.sharding import REPLICATED, Partition, Split
from graphc.ir.site import Site, user_line
from graphc.ir.types import Shape, TensorType, TupleType, as_integer, as_size, same_shape
from graphc.ops.core import Builder, Value
from graphc.ops.creation import zeros_like
from graphc.ops.indexing import scatter_checked
from graphc.ops.movement import moveaxis
from graphc.ops.promotion import as_value, result_type
from graphc.ops.tuples import TupleOp, elements

ENDLESS = 2**31 - 1  # the length of a while loop that has no `max_steps`
_DEEPEST = 64  # a plan holds a loop's plan, and is read by recursion


@dataclass(frozen=True)
class _ScanVariable(Op):
    kind = Kind.STORED
    loop: str

    def loops(self, of_operands: frozenset[str]) -> frozenset[str]:
        return frozenset([self.loop])


class ScanStep(_ScanVariable):
    """A step's position in the xs. In a reverse scan it counts down."""

    name = "step"

    def infer(self) -> TensorType:
        return TensorType((), dtypes.INT32)


@dataclass(frozen=True)
class Carry(_ScanVariable):
    name = "carry"
    number: int
    shape: Shape
    dtype: DType

    def infer(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


@dataclass(frozen=True)
class ScanSlice(Op):
    """The slice of an array that a step sees."""

    name, kind = "at", Kind.VIEW
    length: Size

    def infer(self, xs: TensorType, step: TensorType) -> TensorType:
        if not xs.shape:
            raise Error("a scalar has no axis to scan along")
        if not may_equal(xs.shape[0], self.length):
            raise Error(f"the scan has {self.length} steps, and {xs} has {xs.shape[0]}")
        return TensorType(xs.shape[1:], xs.dtype)

    def vjp(self, slot: int, grad: Value, out: Value, xs: Value, step: Value) -> Value:
        return scatter_checked(zeros_like(xs), step, grad, 0, adds=True)

    def shard(self, slot: int, split: Split, *_: TensorType) -> Partition | None:
        return Partition((split, REPLICATED), split.along(split.axis - 1)) if split.axis else None


@dataclass(frozen=True)
class Scan(TupleOp):
    """A loop whose operands are the first carries, the next ones, and one step's ys.

    The results are the last carries, and the ys of all the steps. With a dynamic `count`, only
    the steps at positions below it run, and the others' ys are garbage.
    """

    name = "scan"
    loop: str
    length: Size
    reverse: bool
    carries: int
    count: Size | None = None

    def loops(self, of_operands: frozenset[str]) -> frozenset[str]:
        return of_operands - {self.loop}

    def infer(self, *operands: TensorType) -> TensorType:
        inits, rest = operands[: self.carries], operands[self.carries :]
        for number, (old, new) in enumerate(zip(inits, rest, strict=False)):
            if old.dtype != new.dtype or not same_shape(old.shape, new.shape):
                raise Error(f"carry {number} enters the step as {old}, and leaves it as {new}")
        if isinstance(self.length, int) and self.length < 0:
            raise Error(f"the length cannot be {self.length}")
        assume_at_most(0, self.length)
        ys = (TensorType((self.length, *y.shape), y.dtype) for y in rest[self.carries :])
        return TupleType.of((*inits, *ys))

    def simplified_element(self, number: int, type_: TensorType, *operands: Value) -> Any:
        return operands[number] if self.length == 0 else None


@dataclass
class ScanParts:
    """A scan taken apart, or one that is being put together."""

    graph: Builder
    loop: str
    length: Size
    reverse: bool
    inits: list[Value] = field(default_factory=list)
    nexts: list[Value] = field(default_factory=list)
    ys: list[Value] = field(default_factory=list)
    count: Size | None = None

    @staticmethod
    def of(graph: Builder, op: Scan, operands: Sequence[Value]) -> ScanParts:
        count, values = op.carries, list(operands)
        parts = values[:count], values[count : 2 * count], values[2 * count :]
        return ScanParts(graph, op.loop, op.length, op.reverse, *parts, op.count)

    @property
    def around(self) -> frozenset[str]:
        """The outer loops that its body depends on."""
        return frozenset[str]().union(*(x.loops for x in self.nexts + self.ys)) - {self.loop}

    def emptied(self) -> ScanParts:
        return ScanParts(self.graph, self.loop, self.length, self.reverse, count=self.count)

    def step(self) -> Value:
        return self.graph.apply(ScanStep(self.loop))

    def slice_of(self, xs: Value) -> Value:
        return self.graph.apply(ScanSlice(self.length), xs, self.step())

    def carry(self, init: Value) -> Value:
        """Add a carry. The caller appends its next value."""
        self.inits.append(init)
        return self.graph.apply(Carry(self.loop, len(self.inits) - 1, init.shape, init.dtype))

    def finish(self) -> list[Value]:
        """Add the `Scan` node. Return the last carries, and then the stacked ys."""
        op = Scan(self.loop, self.length, self.reverse, len(self.inits), self.count)
        return elements(self.graph.apply(op, *self.inits, *self.nexts, *self.ys))

    def finish_with(self, carries: int) -> tuple[list[Value], list[Value]]:
        """Finish a scan to which so many carries were added. Return its old results, and those."""
        results, old = self.finish(), len(self.inits) - carries
        return results[:old] + results[len(self.inits) :], results[old : len(self.inits)]

    def number_of(self, value: Value) -> int | None:
        """Return which of this loop's carries `value` is, if any."""
        return op.number if isinstance(op := value.op, Carry) and op.loop == self.loop else None

    def is_step(self, value: Value) -> bool:
        return value.op == ScanStep(self.loop) if isinstance(value.op, ScanStep) else False

    def is_slice(self, value: Value) -> bool:
        return isinstance(value.op, ScanSlice) and self.is_step(value.operands[1])

    def body(self, roots: Sequence[Value] | None = None) -> list[Value]:
        """List in order what each step computes for `roots`, with the bodies of inner scans."""
        around = self.around
        pending, found = list(self.nexts + self.ys if roots is None else roots), set()
        while pending:
            if (value := pending.pop()) not in found and not value.loops <= around:
                found.add(value)
                pending += value.operands
        return sorted(found, key=lambda value: value.node)

    def captured(self) -> list[Value]:
        """List what the body uses whole, from outside the loop."""
        body = self.body()
        used = (x for value in body if not self.is_slice(value) for x in value.operands)
        outside = {*used, *self.nexts, *self.ys}.difference(body)
        return sorted(outside, key=lambda value: value.node)

    def copy(
        self,
        roots: Sequence[Value],
        replace: Callable[[Value], Value | None],
        has_effects: bool = True,
    ) -> dict[Value, Value]:
        """Build `roots` again with some values replaced. Return the new node for each old one."""
        copies = {root: root for root in roots}
        for value in self.body(roots):
            with self.graph.building(value.site):
                operands = [copies.get(operand, operand) for operand in value.operands]
                new = operands[0] if value.op.has_effect and not has_effects else replace(value)
                if new is None:
                    is_same = all(a is b for a, b in zip(operands, value.operands, strict=True))
                    new = value if is_same else self.graph.apply(value.op, *operands)
            copies[value] = new
        return copies


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: Any = None,
    reverse: bool = False,
    axis: int = 0,
) -> tuple[Any, Any]:
    """Applies `step(carry, x) -> (carry, y)` along an axis of `xs`, on which it stacks the ys.

    Returns the last carry and the stacked ys. Each of them may be a value, None, or a tuple, list
    or dict. Without `xs`, give a `length`. With `reverse`, the steps begin at the end, and each y
    stays at the position of its x.

    >>> g = graphc.Graph()
    >>> total, before = graphc.scan(lambda c, x: (c + x, c), 0, g.arange(4))
    >>> graphc.compile(before, on="cpu")().numpy()
    array([0, 0, 1, 3])
    """
    values = [leaf for leaf in trees.leaves((init, xs)) if isinstance(leaf, Value)]
    if not values:
        problem = "init or xs needs a value of a graph; g.constant(...) makes one from an array"
        raise Site("scan", user_line()).error(problem)
    graph = values[0].graph
    site = graph.site or Site("scan", user_line())

    with graph.building(site, values):
        if not callable(step):
            raise Error(f"the step must be a function, not {type(step).__name__}")
        if len(graph.scans) >= _DEEPEST:
            raise Error(f"scans can be nested at most {_DEEPEST} deep")
        sequences = [leaf_as_value(leaf, values) for leaf in trees.leaves(xs)]
        axis = as_integer(axis, "the axis")
        sequences = [moveaxis(x, axis, 0) if x.ndim else x for x in sequences]
        loop = ScanParts(graph, graph.next_name("scan"), _length(sequences, length), bool(reverse))
        carries = [loop.carry(leaf_as_value(leaf, values)) for leaf in trees.leaves(init)]
        slices = list(map(loop.slice_of, sequences))
        position = loop.step()

    # Outside the site, so that the step's own lines are blamed for its errors.
    with graph.repeating(loop.length, position, loop.reverse):
        returned = step(trees.like(init, carries), trees.like(xs, slices))

    with graph.building(site):
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise Error("the step must return a pair: the carry, and a y or None")
        if (nexts := trees.leaves_like(init, returned[0])) is None:
            raise Error("the step must return a carry with the structure of init")
        loop.nexts = [as_carry(new, old) for new, old in zip(nexts, carries, strict=True)]
        loop.ys = [leaf_as_value(y, values) for y in trees.leaves(returned[1])]
        results = iter(finish_for_gradients(loop, carries))
        last = trees.like(init, results)
        return last, trees.like(returned[1], (moveaxis(ys, 0, axis) for ys in results))


def finish_for_gradients(loop: ScanParts, carries: list[Value]) -> list[Value]:
    """Finish a scan, with each step's carries as further ys. They go unless a VJP uses them."""
    loop.ys += carries
    return loop.finish()


def leaf_as_value(leaf: Any, values: list[Value]) -> Value:
    """Make a value of a leaf. As everywhere, nothing becomes float64 unasked."""
    if isinstance(leaf, Value | Dim) or as_numbers(leaf).dtype != dtypes.FLOAT64:
        return as_value(leaf, values[0])
    return as_value(leaf, values[0], result_type([*values, leaf]))


def _length(sequences: list[Value], length: Any) -> Any:
    if length is not None:
        return as_size(length)
    if not sequences:
        raise Error("give xs, or a length")
    return sequences[0].shape[0] if sequences[0].ndim else 0


def as_carry(new: Any, old: Value) -> Value:
    return as_value(new, old, None if isinstance(new, Value) else old.dtype)
