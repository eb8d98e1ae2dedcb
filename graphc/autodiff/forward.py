"""Forward-mode differentiation. Each JVP follows from the op or its VJP, so ops need no rule."""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphc.autodiff.dependence import dependents, sources_of_result
from graphc.autodiff.remat import RematBarrier, with_twins
from graphc.autodiff.reverse import check_floats, strays_of, through_norm, transposed
from graphc.autodiff.zeros import KnownZeros, Zeros, flat_at_zero, is_steep_at_zero
from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.op import Kind, Op
from graphc.ir.site import Site, warn
from graphc.ir.types import TupleType, same_shape
from graphc.ops.core import Value
from graphc.ops.creation import Like, zeros_like
from graphc.ops.custom import CustomGradient
from graphc.ops.elementwise import isnan
from graphc.ops.operation import located
from graphc.ops.passing import Copy, where
from graphc.ops.promotion import as_value
from graphc.ops.scan import Scan, ScanParts, finish_for_gradients
from graphc.ops.tuples import GetTupleElement


@located
def jvp(outputs: Sequence[Value], values: Sequence[Value], tangents: Sequence[Any]) -> list[Value]:
    """Return the derivative of each of `outputs`, as `values` move in the direction of `tangents`.

    >>> g = graphc.Graph()
    >>> x = g.input("x", (3,))
    >>> (slope,) = graphc.jvp([x * x], [x], [[1, 0, 10]])
    >>> graphc.compile(slope, on="cpu")(x=[1, 2, 3]).numpy()
    array([ 2.,  0., 60.], dtype=float32)
    """
    check_floats(outputs, "outputs to differentiate")
    check_floats(values, "values to differentiate by")
    if not isinstance(tangents, list | tuple) or len(tangents) != len(values):
        raise Error(f"expected a list of tangents, one for each of the {len(values)} values")
    seeds: dict[Value, Value] = {}
    for value, given in zip(values, tangents, strict=True):
        if not same_shape((tangent := as_value(given, value, value.dtype)).shape, value.shape):
            raise Error(f"{value.site.label} is {value.type}, but its tangent is {tangent.type}")
        for x in with_twins(value):
            seeds[x] = seeds[x] + tangent if x in seeds else tangent
    if not outputs:
        return []
    if strays := strays_of(outputs, values):
        warn(
            f"no output depends on {', '.join(map(repr, strays))}. Writing an expression such as"
            " x[:, 0] again makes a new value: pass the one that the outputs were computed from"
        )
    found = _Linearization(KnownZeros(outputs[0].graph), outputs, seeds).tangents
    return [found[y] if y in found else zeros_like(y) for y in outputs]


class _Linearization:
    """The `tangents` of what lies between the `seeds` and the `outputs`, as far as the `stops`."""

    def __init__(
        self,
        known: KnownZeros,
        outputs: Sequence[Value],
        seeds: Mapping[Value, Value],
        stops: Container[Value] = frozenset(),
    ) -> None:
        self.tangents = dict(seeds)
        self._known = known
        self._of_results: dict[Value, Mapping[int, Value]] = {}  # of nodes that have several
        ancestors = _ancestors(outputs, stops)
        self._moving = dependents(seeds, ancestors, _differentiable_operands)
        # The bodies of scans that are finished have linearizations of their own.
        loops = frozenset[str]().union(*(y.loops for y in outputs))
        between = [x for x in ancestors if x in self._moving and x.loops <= loops]
        self._flat = flat_at_zero(between, {x.node for x in self._moving})
        tangent_site = functools.cache(_tangent_site)
        for out in between:
            with out.graph.building(tangent_site(out.site)):
                if isinstance(op := out.op, Scan):
                    self._of_results[out] = self._through_scan(out, op)
                elif isinstance(out.type, TupleType):
                    self._of_results[out] = self._through_expansion(out)
                elif terms := [*self._terms(out), *([seeds[out]] if out in seeds else [])]:
                    self.tangents[out] = functools.reduce(operator.add, terms)

    def _terms(self, out: Value) -> Iterator[Value]:
        op, operands, tangents = out.op, out.operands, self.tangents
        if isinstance(op, GetTupleElement):
            if op.number in (results := self._of_results.get(operands[0], {})):
                yield results[op.number]
            return
        moving = {x for x in _differentiable_operands(out) if x in tangents}
        if moving and _is_linear(op):
            yield out.graph.apply(op, *map(self._tangent_or_zero, operands))
            return
        for slot, x in enumerate(operands):
            if x in moving and (term := self._term(out, slot, tangents[x])) is not None:
                yield term

    def _tangent_or_zero(self, x: Value) -> Value:
        """Return the tangent of a float. Any other operand, such as an index, stays as it is."""
        if x.dtype not in dtypes.FLOATS:
            return x
        return self.tangents[x] if x in self.tangents else zeros_like(x)

    def _term(self, out: Value, slot: int, tangent: Value) -> Value | None:
        """Return the part of the tangent of `out` that comes from one operand."""
        op, operands = out.op, out.operands
        if op.is_contraction:  # linear in each operand
            return out.graph.apply(op, *operands[:slot], tangent, *operands[slot + 1 :])
        if not op.is_elementwise or isinstance(op, CustomGradient):
            return self._transposed_vjp(out, slot, tangent)
        # The Jacobian is diagonal, so the JVP is the VJP.
        if slot == 0 and operands[0] in self._flat and is_steep_at_zero(out):
            return through_norm(tangent, out, *operands)
        if (term := op.vjp(slot, tangent, out, *operands)) is None:
            return None
        if op.name == "multiply" and self._known.left_by(out, slot):  # by a mask
            return where(isnan(term) & (operands[1 - slot] == 0), 0, term)
        return self._known.kept(Zeros.SOMEWHERE, tangent, out, slot, term)

    def _transposed_vjp(self, out: Value, slot: int, tangent: Value) -> Value | None:
        """A VJP is linear in the gradient that it is given, and its VJP by that is the JVP."""
        grad, stops = out.graph.apply(RematBarrier(), out), {out, *out.operands, tangent}
        if (pulled := out.op.vjp(slot, grad, out, *out.operands)) is None:
            return None
        if pulled is NotImplemented:
            return self._term_of_expansion(out, slot, tangent)
        term = transposed(self._known, pulled, grad, tangent, {x.node for x in (grad, *stops)})
        if term is not None and _reads(term, grad, stops):
            raise Error(f"{out.op.name} has no JVP, since its gradient is not linear in `grad`")
        return term

    def _term_of_expansion(self, out: Value, slot: int, tangent: Value) -> Value | None:
        operands = out.operands
        own = out.graph.apply(RematBarrier(), operands[slot])  # one value may fill several slots
        expanded = out.op.expanded(*operands[:slot], own, *operands[slot + 1 :])
        inner = _Linearization(self._known, [expanded], {own: tangent}, {own, *operands})
        return inner.tangents.get(expanded)

    def _through_expansion(self, results: Value) -> dict[int, Value]:
        operands = results.operands
        return self._within(results.op.expanded(*operands), set(operands), {})

    def _through_scan(self, scan: Value, op: Scan) -> dict[int, Value]:
        """A scan's JVP: a scan that repeats each step, and carries tangents beside the values."""
        old = ScanParts.of(scan.graph, op, scan.operands)
        new = replace(old.emptied(), loop=scan.graph.next_name("scan"))
        carries = list(map(new.carry, old.inits))

        def again(value: Value) -> Value | None:
            if (number := old.number_of(value)) is not None:
                return carries[number]
            return new.step() if old.is_step(value) else None

        copies = old.copy(old.nexts + old.ys, again, has_effects=False)
        made = [copies[x] for x in old.nexts + old.ys]
        live = [
            number
            for number in range(op.carries)
            if not self._moving.isdisjoint(sources_of_result(scan, number))
        ]
        seeds = {carries[n]: new.carry(self._tangent_or_zero(old.inits[n])) for n in live}
        body = old.body()
        outside = {*made, *(x for y in body for x in y.operands)}.difference(
            body, map(copies.__getitem__, body)
        )
        found = self._within(made, outside, seeds)

        emitted = [n for n in found if n >= op.carries]
        new.nexts = made[: op.carries]
        new.nexts += [found[n] if n in found else zeros_like(made[n]) for n in live]
        new.ys = [found[n] for n in emitted]
        results = finish_for_gradients(new, [*carries, *seeds.values()])
        return dict(zip(live + emitted, results[op.carries :], strict=False))

    def _within(
        self, outputs: Sequence[Value], outside: set[Value], seeds: dict[Value, Value]
    ) -> dict[int, Value]:
        """Return by number the tangents of `outputs`, which were just built from `outside`."""
        seeds = seeds | {x: self.tangents[x] for x in outside if x in self.tangents}
        found = _Linearization(self._known, outputs, seeds, outside).tangents
        return {number: found[y] for number, y in enumerate(outputs) if y in found}


def _is_linear(op: Op) -> bool:
    return op.is_linear or (op.kind is Kind.VIEW and not op.is_composite)


def _differentiable_operands(value: Value) -> list[Value]:
    holds_floats = value.dtype in dtypes.FLOATS or isinstance(value.type, TupleType)
    if not holds_floats or type(value.op) in (Copy, Like):
        return []
    return value.operands[isinstance(value.op, CustomGradient) :]


def _ancestors(outputs: Sequence[Value], stops: Container[Value]) -> list[Value]:
    """List in order the `outputs` and what a tangent can reach them from, short of the `stops`."""
    pending, found = list(outputs), set()
    while pending:
        if (value := pending.pop()) not in found and value not in stops:
            found.add(value)
            pending += _differentiable_operands(value)
    return sorted(found, key=lambda value: value.node)


def _reads(result: Value, source: Value, stops: set[Value]) -> bool:
    """Whether `result` needs the numbers in `source`, and not only its shape."""
    graph = result.graph
    shapes = {x.node for x in graph.values[source.node :] if isinstance(x.op, Like)}
    return source.node in graph.dag.back_to(shapes | {x.node for x in stops}, [result.node])


def _tangent_site(site: Site) -> Site:
    return Site(f"{site.label} tangent", site.place, context=site.context)
