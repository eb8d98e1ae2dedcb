"""Hoisting: taking work out of scans, to be done for all the steps at once.

A product that does not depend on the carry, such as an input projection, moves before the loop. One
that the carry does not depend on, like an output projection or a weight's gradient, moves behind.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.dims import Size
from graphc.ir.op import Kind
from graphc.ir.types import product
from graphc.loops.independent import has_independent_rows
from graphc.loops.rewrites import prune_scans, pruned, rewrite_scans
from graphc.ops import reduce
from graphc.ops.branching import exits_early
from graphc.ops.core import Value
from graphc.ops.creation import Full, Like
from graphc.ops.dynamic import along, last_step, masked_steps, run_time_size
from graphc.ops.indexing import CheckedIndex, Scatter, Take, scatter_checked, take_checked
from graphc.ops.linalg import MatMul
from graphc.ops.movement import broadcast_to, expand_dims, reshape, swapaxes
from graphc.ops.passing import where
from graphc.ops.reduce import Sum
from graphc.ops.scan import ScanParts
from graphc.ops.scatter_rows import Sort
from graphc.ops.slicing import concat
from graphc.passes.simplify import simplify

_LARGEST_STACK = 2 << 30  # bytes. A scan may be there precisely to avoid such an array.


def hoist(computation: Computation, splits_batch: bool) -> Computation:
    independent: set[str] = set()

    def take_out(loop: ScanParts, used: Collection[int]) -> Mapping[int, Value]:
        if exits_early(loop):  # most of its steps may never run
            return dict(enumerate(loop.finish()))
        # Where rows run in registers, a reduction costs less there than the stack of its operand.
        products = _ProductHoister(loop, splits_batch)
        results = products.results()
        if has_independent_rows(pruned(products.shorter, products.needed(used))[0]):
            independent.add(loop.loop)
            return results
        return _Hoister(loop, splits_batch).results()

    def emit_early(loop: ScanParts, used: Collection[int]) -> Mapping[int, Value]:
        return _emit_next_carries(loop, only_repeats=loop.loop in independent)

    for each in (take_out, emit_early):
        computation = rewrite_scans(simplify(prune_scans(computation)), each)
    return simplify(prune_scans(computation))


def hoist_indices(computation: Computation) -> Computation:
    """Hoist only exact work on indices, since `program.loop`'s bits must ignore its length."""

    def take_out(loop: ScanParts, used: Collection[int]) -> Mapping[int, Value]:
        is_while = exits_early(loop)
        return dict(enumerate(loop.finish())) if is_while else _IndexHoister(loop, False).results()

    return rewrite_scans(computation, take_out)


def _emit_next_carries(loop: ScanParts, only_repeats: bool) -> Mapping[int, Value]:
    """Store a carry that is also a y in the step that makes it. A later copy would cost a stage.

    With `only_repeats`, that is done only where the next carry is a y already.
    """
    numbers = list(map(loop.number_of, loop.ys))
    if only_repeats:
        emitted = set(loop.ys)
        numbers = [n if n is not None and loop.nexts[n] in emitted else None for n in numbers]
    loop.ys = [y if n is None else loop.nexts[n] for y, n in zip(loop.ys, numbers, strict=True)]
    first = {y: position for position, y in reversed(list(enumerate(loop.ys, len(loop.inits))))}
    results = loop.finish()
    ys = [results[first[y]] for y in loop.ys]
    for position, number in enumerate(numbers):
        if number is not None:
            init, later = loop.inits[number][None], ys[position]
            ys[position] = concat([later[1:], init] if loop.reverse else [init, later[:-1]])
            if loop.reverse and loop.count is not None:
                is_last = loop.graph.arange(loop.length, dtype=dtypes.INT32) == last_step(loop)
                ys[position] = where(along(is_last, 0, later), init, ys[position])
    return dict(enumerate(results[: len(loop.inits)] + ys))


class _Hoister:
    def __init__(self, loop: ScanParts, splits_batch: bool) -> None:
        self.loop, self.graph, self.splits_batch = loop, loop.graph, splits_batch
        self.body, self.shorter = dict.fromkeys(loop.body()), loop.emptied()
        self.replaced: set[int] = set()  # the results that no longer come from the loop
        self.uses = Counter([*loop.nexts, *loop.ys, *(x for y in self.body for x in y.operands)])
        self.stacks: dict[Value, Value] = {}  # for all the steps, of what does not need the loop
        self._stack_all(self.body, self.stacks)

    def results(self) -> Mapping[int, Value]:
        loop, count = self.loop, len(self.loop.inits)
        sums = {n: terms for n in range(count) if (terms := self._terms_added_to(n))}
        recurring = set(loop.body([new for n, new in enumerate(loop.nexts) if n not in sums]))
        tail = dict.fromkeys(value for y in loop.ys for value in self._tail_of(y, recurring))
        needs = [x for terms in sums.values() for term in terms for x in self._needs(term)]
        needs += [x for value in tail for x in value.operands if x in self.body and x not in tail]
        saved = [x for x in dict.fromkeys(needs) if x not in self.stacks]

        shorter = self.shorter
        copies = loop.copy(loop.nexts + loop.ys + saved, self._from_outside)
        shorter.inits = loop.inits
        shorter.nexts, shorter.ys = (
            [copies[x] for x in each] for each in (loop.nexts, loop.ys + saved)
        )
        results = shorter.finish()

        stacks = self.stacks | dict(zip(saved, results[count + len(loop.ys) :], strict=True))
        self._stack_all(sorted(tail, key=lambda value: value.node), stacks)
        for number, terms in sums.items():
            totals = (self._total(term, stacks) for term in terms)
            results[number] = functools.reduce(operator.add, totals, loop.inits[number])
        ys = enumerate(loop.ys, count)
        outside = {number: stacks[y] for number, y in ys if y in stacks and self._may_leave(y)}
        self.replaced = {*sums, *outside}
        return dict(enumerate(results)) | outside

    def _may_leave(self, y: Value) -> bool:
        return True

    def needed(self, used: Collection[int]) -> set[int]:
        """Return which results of the `shorter` loop are used, given those of the original."""
        count = len(self.loop.inits)
        saved = range(count + len(self.loop.ys), count + len(self.shorter.ys))
        return {*used, *saved} - self.replaced

    def _from_outside(self, value: Value) -> Value | None:
        is_hoisted = value in self.stacks and self._is_worth_storing(value)
        return self.loop.slice_of(self.stacks[value]) if is_hoisted else None

    def _is_worth_storing(self, value: Value) -> bool:
        """Whether to hoist a value for its own sake. Maps cost no memory inside the loop."""
        return value.op.kind in (Kind.REDUCTION, Kind.ANCHOR)

    def _tail_of(self, y: Value, recurring: Container[Value]) -> list[Value]:
        """List what only `y` needs, if that has a product and can be computed after the loop."""
        loop = self.loop
        own = (x for x in loop.body([y]) if x not in recurring and x not in self.stacks)
        tail = [x for x in own if loop.number_of(x) is None]
        touched = (x for value in tail for x in (value, *value.operands) if x in self.body)
        can_wait = all(x.op.batch(loop.length) for x in tail) and all(map(self._fits, touched))
        return tail if can_wait and any(isinstance(x.op, MatMul) for x in tail) else []

    def _stack_all(self, values: Iterable[Value], stacks: dict[Value, Value]) -> None:
        for value in values:
            with self.graph.building(value.site):
                if value not in stacks and (stack := self._stack(value, stacks)) is not None:
                    stacks[value] = stack

    def _fits(self, value: Value) -> bool:
        return int(self.loop.length) * value.type.nbytes <= _LARGEST_STACK

    def _stack(self, value: Value, stacks: Mapping[Value, Value]) -> Value | None:
        """Return `value` for all the steps, if that can be had from the known `stacks`."""
        loop, op, operands = self.loop, value.op, value.operands
        if loop.is_slice(value):
            return operands[0]
        if loop.is_step(value):
            return self.graph.arange(loop.length, dtype=value.dtype)
        if not operands or any(x in self.body and x not in stacks for x in operands):
            return None
        if op.kind is not Kind.VIEW and not self._fits(value):
            return None
        is_fixed = [x not in self.body for x in operands]
        if isinstance(op, MatMul) and value.ndim == 2 and any(is_fixed):
            a, b = (stacks.get(x, x) for x in operands)
            return self._tall(op, a, b) if is_fixed[1] else self._tall(op, b.mT, a.mT).mT
        if op == Take(0) and is_fixed[0]:
            return take_checked(operands[0], masked_steps(stacks[operands[1]], loop.count), 0)
        if isinstance(op, CheckedIndex):
            return self.graph.apply(op, masked_steps(stacks[operands[0]], loop.count))
        if (stacked := op.batch(loop.length)) is None:
            return None
        return self.graph.apply(stacked, *(self._for_each_step(x, stacks) for x in operands))

    def _for_each_step(
        self, value: Value, stacks: Mapping[Value, Value], count: Size | None = None
    ) -> Value:
        """Return `value` for all the steps. Given their `count`, it is zero for the others."""
        views = []
        while value in self.body and value not in stacks:
            views.append(value.op.batch(self.loop.length))
            value = value.operands[0]
        shape = (self.loop.length, *value.shape)
        stack = stacks[value] if value in self.body else broadcast_to(expand_dims(value, 0), shape)
        stack = masked_steps(stack, count)
        for view in reversed(views):
            assert view is not None, "only views of what was saved are missing"
            stack = self.graph.apply(view, stack)
        return stack

    def _in_row_order(self, stack: Value) -> Value:
        """Order steps and rows for merging. The batch stays sharded only if it is outermost."""
        return swapaxes(stack, 0, 1) if self.splits_batch else stack

    def _rows(self, stack: Value) -> Value:
        return reshape(self._in_row_order(stack), (product(stack.shape[:2]), *stack.shape[2:]))

    def _tall(self, op: MatMul, stack: Value, matrix: Value) -> Value:
        shape = (*self._in_row_order(stack).shape[:2], matrix.shape[1])
        return self._in_row_order(reshape(self.graph.apply(op, self._rows(stack), matrix), shape))

    def _terms_added_to(self, number: int) -> list[Value]:
        """List the terms of a carry that only accumulates, if summing them later saves work."""
        pending, terms = [self.loop.nexts[number]], []
        while pending:
            if (value := pending.pop()).op.is_addition and value in self.body:
                pending += value.operands
            else:
                terms.append(value)
        own = {x for x in self.body if self.loop.number_of(x) == number}
        terms_but_own = [term for term in terms if term not in own]
        if len(terms) - len(terms_but_own) != 1 or sum(self.uses[x] for x in own) != 1:
            return []
        sums = [x for x in self.loop.body([self.loop.nexts[number]]) if x.op.is_addition]
        is_seen = any(self.uses[x] > 1 and self._depends_on(x, number) for x in sums)
        dtype, cores = self.loop.inits[number].dtype, map(self._core, terms_but_own)
        # A 16-bit carry would round after every step.
        is_worth_it = dtype in dtypes.HALVES or any(
            x not in {*self._factors(x)} for x in cores if x in self.body
        )
        fits = all(self._fits(x) for term in terms_but_own for x in self._needs(term))
        is_float = dtype in dtypes.FLOATS
        return terms_but_own if is_float and is_worth_it and fits and not is_seen else []

    def _depends_on(self, value: Value, number: int) -> bool:
        return any(self.loop.number_of(x) == number for x in self.loop.body([value]))

    def _core(self, value: Value) -> Value:
        while value in self.body and value.op.is_permutation:
            (value,) = value.operands
        return value

    def _factors(self, core: Value) -> list[Value]:
        """List what a term's sum over the steps is computed from."""
        op, operands = core.op, core.operands
        if core not in self.body:
            return []
        if isinstance(op, Sum) or (isinstance(op, MatMul) and core.ndim == 2):
            return operands
        if op == Scatter(0, True) and isinstance(base := operands[0].op, Full | Like):
            return operands[1:] if base.fill_value == 0 else [core]
        return [core]

    def _needs(self, term: Value) -> list[Value]:
        """List the values that the loop must save for a term."""
        cores = map(self._core, self._factors(self._core(term)))
        return [x for x in cores if x in self.body and x not in self.stacks]

    def _total(self, term: Value, stacks: Mapping[Value, Value]) -> Value:
        views, core = [], self._core(term)
        while term is not core:
            views.append(term)
            (term,) = term.operands
        total = self._total_of_core(core, stacks)
        for view in reversed(views):
            with self.graph.building(view.site):
                total = self.graph.apply(view.op, total)
        return total

    def _total_of_core(self, term: Value, stacks: Mapping[Value, Value]) -> Value:
        op, count = term.op, self.loop.count
        with self.graph.building(term.site):
            if term not in self.body:
                return term * (
                    self.loop.length
                    if count is None
                    else run_time_size(self.graph, count).astype(term.dtype)
                )
            factors = self._factors(term)
            first, *rest = (self._for_each_step(x, stacks, count) for x in factors)
            if factors[0] is term:
                return reduce.sum(first, 0)
            if isinstance(op, MatMul):
                return self.graph.apply(op, self._rows(first.mT).mT, self._rows(rest[0]))
            if isinstance(op, Sum):
                return reshape(reduce.sum(first, [0, *(x + 1 for x in op.axis)]), term.shape)
            zeros = self.graph.zeros(term.shape, term.dtype)
            return scatter_checked(zeros, self._rows(first), self._rows(rest[0]), 0, adds=True)


class _ProductHoister(_Hoister):
    """A hoister that leaves reductions in the loop."""

    def _is_worth_storing(self, value: Value) -> bool:
        return value.op.kind is Kind.ANCHOR

    def _may_leave(self, y: Value) -> bool:
        kinds = {value.op.kind for value in self.loop.body([y])}
        return Kind.ANCHOR in kinds or Kind.REDUCTION not in kinds


class _IndexHoister(_Hoister):
    """A hoister of index checks and sorts, whose launches for one step cannot fill a card."""

    def _fits(self, value: Value) -> bool:
        return value.dtype not in dtypes.FLOATS

    def _is_worth_storing(self, value: Value) -> bool:
        return isinstance(value.op, Sort) or (value.op.kind is Kind.REDUCTION and value.size == 1)

    def _terms_added_to(self, number: int) -> list[Value]:
        return []
