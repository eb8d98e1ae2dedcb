"""Reverse-mode differentiation, by each op's VJP. It adds ordinary nodes, so it nests."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from graphc.autodiff.remat import RematBarrier, is_in_scan, region_of, rematerialized, with_twins
from graphc.autodiff.zeros import DENSE, KnownZeros, Zeros, flat_at_zero, is_steep_at_zero
from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.op import Op
from graphc.ir.site import Site, warn
from graphc.ir.types import TupleType
from graphc.ops.core import Value
from graphc.ops.creation import Like, State, ones_like, zeros_like
from graphc.ops.operation import located
from graphc.ops.passing import Copy, where
from graphc.ops.scan import ENDLESS, Scan, ScanParts, finish_for_gradients
from graphc.ops.tuples import GetTupleElement, element, producer_of
from graphc.patterns.recognize import recognized, replaced_nodes


class _Term(NamedTuple):
    """A part of a value's gradient."""

    value: Value
    zeros: Zeros = DENSE

    def plus(self, other: _Term) -> _Term:
        return _Term(self.value + other.value, self.zeros & other.zeros)


_Terms = Iterable[tuple[Value, _Term]]  # values, each with a part of its gradient


@located
def grad(loss: Value, values: Sequence[Value]) -> list[Value]:
    """Return the gradient of a scalar `loss` with respect to each of `values`.

    >>> g = graphc.Graph()
    >>> x = g.input("x", (3,))
    >>> (dx,) = graphc.grad(graphc.sum(x * x), [x])
    >>> graphc.compile(dx, on="cpu")(x=[1, 2, 3]).numpy()
    array([2., 4., 6.], dtype=float32)
    """
    found = gradients(loss, values)
    _warn_of_strays(loss, [value for value in values if value not in found])
    return [found[value] if value in found else zeros_like(value) for value in values]


def gradients(loss: Value, values: Sequence[Value]) -> dict[Value, Value]:
    """Like `grad`, but without the values that no gradient reaches."""
    _check(loss, values)
    alike = {value: with_twins(value) for value in values}
    seeds, sources = [(loss, _Term(ones_like(loss)))], [x for xs in alike.values() for x in xs]
    found = _backpropagate(KnownZeros(loss.graph), seeds, sources)
    terms = {value: [found[x] for x in each if x in found] for value, each in alike.items()}
    return {value: functools.reduce(operator.add, each) for value, each in terms.items() if each}


def _backpropagate(
    known: KnownZeros, seeds: _Terms, values: Sequence[Value], stops: Container[int] = ()
) -> dict[Value, Value]:
    """Return the gradients of `values`, from the `seeds`. Nothing flows on from the `stops`."""
    terms: dict[Value, list[_Term]] = defaultdict(list)
    for value, term in seeds:
        terms[value].append(term)
    if not values:
        return {}
    graph, dag = values[0].graph, values[0].graph.dag
    ancestors = dag.back_to(stops, (x.node for x in terms))
    asked = {value.node for value in values}
    affected = set(asked)
    for node in ancestors:
        if not affected.isdisjoint(dag.operands(node)):
            affected.add(node)
    between = [graph.values[node] for node in ancestors if node in affected]
    flat = flat_at_zero((x for x in between if x.node not in stops), affected)
    totals: dict[Value, Value] = {}
    picked: dict[Value, dict[int, _Term]] = defaultdict(dict)  # the gradients of a scan's results
    sites: dict[Site, Site] = {}
    again = functools.cache(functools.partial(rematerialized, graph))

    def is_wanted(value: Value) -> bool:
        return value.node in affected and value.dtype in dtypes.FLOATS

    def through_pattern(out: Value, twins: Mapping[Value, Value], total: _Term) -> _Terms | None:
        """Differentiate a composition's faster form, unless a gradient inside it is asked for."""
        if (faster := recognized(twin := twins.get(out, out))) is None:
            return None
        originals = {each.node: x for x, each in twins.items()}
        inside, sources = replaced_nodes(twin, faster)
        inside = {originals[x].node if x in originals else x for x in inside} - {out.node}
        if any(node in asked or node in stops for node in inside):
            return None
        pairs = ((graph.values[node], originals.get(node, graph.values[node])) for node in sources)
        wanted = {seen: x for seen, x in pairs if is_wanted(x)}
        found = _backpropagate(known, [(faster, total)], list(wanted), set(sources))
        return [(wanted[seen], _Term(term, total.zeros)) for seen, term in found.items()]

    def through(out: Value, total: _Term) -> _Terms:
        nodes = None if is_in_scan(out) else region_of(out)
        twins = {} if nodes is None else again(nodes)
        if (parts := through_pattern(out, twins, total)) is not None:
            yield from parts
            return
        producer = producer_of(out)
        seen = [twins.get(x, x) for x in (out, *producer.operands)]
        for slot, x in enumerate(producer.operands):
            if not is_wanted(x):
                continue
            if slot == 0 and x in flat and is_steep_at_zero(out):
                term = through_norm(total.value, *seen)
            else:
                term = _through_op(known, producer.op, slot, total, *seen)
            if term is not None:
                term = known.kept(total.zeros, total.value, out, slot, term)
                yield x, _Term(term, total.zeros | known.left_by(out, slot))

    for out in reversed(between):
        if out not in terms and out not in picked:
            continue
        with graph.building(sites.setdefault(out.site, _gradient_site(out.site))):
            if isinstance(op := out.op, Scan):
                found = _through_scan(known, out, op, picked.pop(out), affected)
            else:
                total = functools.reduce(_Term.plus, terms.pop(out))
                totals[out] = total.value
                if out.node in stops:
                    continue
                if isinstance(op, GetTupleElement) and isinstance(out.operands[0].op, Scan):
                    earlier = (results := picked[out.operands[0]]).get(op.number)
                    results[op.number] = total if earlier is None else earlier.plus(total)
                    continue
                found = through(out, total)
            for operand, term in found:
                if is_wanted(operand):
                    terms[operand].append(term)
    return {value: totals[value] for value in values if value in totals}


def _through_op(
    known: KnownZeros, op: Op, slot: int, grad: _Term, out: Value, *operands: Value
) -> Any:
    if (term := op.vjp(slot, grad.value, out, *operands)) is not NotImplemented:
        return term
    own = out.graph.apply(RematBarrier(), operands[slot])  # the same value may fill several slots
    expanded = op.expanded(*operands[:slot], own, *operands[slot + 1 :])
    expanded = (
        expanded[own_op.number] if isinstance(own_op := out.op, GetTupleElement) else expanded
    )
    return _backpropagate(known, [(expanded, grad)], [own], {x.node for x in (own, *operands)}).get(
        own
    )


def transposed(
    known: KnownZeros, result: Value, source: Value, grad: Value, stops: Container[int]
) -> Value | None:
    """Apply to `grad` the transpose of the linear function that makes `result` from `source`."""
    return _backpropagate(known, [(result, _Term(grad))], [source], stops).get(source)


def through_norm(grad: Value, out: Value, x: Value, *rest: Value) -> Value:
    """The VJP of a norm's root or log: zero where x is, and with a finite gradient of its own."""
    is_zero = x == 0
    slope = out.op.vjp(0, grad, where(is_zero, 1, out), where(is_zero, 1, x), *rest)
    return where(is_zero, 0, slope)


def _through_scan(
    known: KnownZeros, scan: Value, op: Scan, grads: Mapping[int, _Term], affected: Container[int]
) -> _Terms:
    """A scan's VJP: a scan the other way, which repeats and differentiates each step.

    The repetition needs only the saved carries, so `loops.hoist` makes large GEMMs of it.
    """
    if op.length == ENDLESS:
        raise scan.site.error("a while loop has gradients only if it has max_steps")
    graph = scan.graph
    forward = ScanParts.of(graph, op, scan.operands)
    backward = ScanParts(graph, graph.next_name("scan"), op.length, not op.reverse)
    saved = [element(scan, len(forward.ys) + n) for n in range(op.carries)]
    entering = list(map(backward.slice_of, saved))

    def again(value: Value) -> Value | None:
        if (number := forward.number_of(value)) is not None:
            return entering[number]
        return backward.step() if forward.is_step(value) else None

    copies = forward.copy(forward.nexts + forward.ys, again, has_effects=False)
    live = _carries_reached(forward, grads)
    slices = [x for x in forward.body() if forward.is_slice(x) and x.dtype in dtypes.FLOATS]
    slices = [x for x in slices if x.operands[0].node in affected]
    outside = forward.captured()
    captured = [x for x in outside if x.dtype in dtypes.FLOATS and x.node in affected]

    flowing = [
        backward.carry(grads[n].value if n in grads else zeros_like(forward.inits[n])) for n in live
    ]
    # A carry may matter after some steps and not after others, such as the last.
    seeds = [
        (copies[forward.nexts[n]], _Term(each, Zeros.SOMEWHERE))
        for n, each in zip(live, flowing, strict=True)
    ]
    seeds += [
        (copies[y], _Term(backward.slice_of(grads[n].value), grads[n].zeros))
        for n, y in enumerate(forward.ys, op.carries)
        if n in grads
    ]
    sources = [*(entering[n] for n in live), *map(copies.__getitem__, slices), *captured]
    found = _backpropagate(known, seeds, sources, {x.node for x in sources + entering + outside})

    backward.nexts = [found.get(x, zeros_like(x)) for x in sources[: len(live)]]
    captured = [x for x in captured if x in found]
    slices = [x for x in slices if copies[x] in found]
    sums = [backward.carry(zeros_like(x)) for x in captured]
    backward.nexts += [total + found[x] for total, x in zip(sums, captured, strict=True)]
    backward.ys = [found[copies[x]] for x in slices]
    targets = [*(forward.inits[n] for n in live), *captured, *(x.operands[0] for x in slices)]
    results = finish_for_gradients(backward, flowing + sums) if targets else []
    return [(x, _Term(each, Zeros.SOMEWHERE)) for x, each in zip(targets, results, strict=False)]


def _carries_reached(loop: ScanParts, results: Collection[int]) -> list[int]:
    """List the carries that a gradient from these results can reach, in any number of steps."""
    body, made = set(loop.body()), loop.nexts + loop.ys
    reached = {number for number in results if number < len(loop.nexts)}
    pending, seen = [made[number] for number in results], set[Value]()
    while pending:
        if (value := pending.pop()) in seen or value not in body:
            continue
        seen.add(value)
        is_float = value.dtype in dtypes.FLOATS
        if is_float and (number := loop.number_of(value)) is not None:
            reached.add(number)
            pending.append(made[number])
        elif (is_float or isinstance(value.type, TupleType)) and type(value.op) not in (Copy, Like):
            pending += value.operands
    return sorted(reached)


def strays_of(outputs: Sequence[Value], values: Sequence[Value]) -> list[Value]:
    """List the values that no output depends on, but for params, which are likely to be meant."""
    others = [value for value in values if not isinstance(value.op, State)]
    needed = set(outputs[0].graph.dag.needed_by(y.node for y in outputs)) if others else set()
    return [x for x in others if needed.isdisjoint(y.node for y in with_twins(x))]


def _warn_of_strays(loss: Value, values: Sequence[Value]) -> None:
    if strays := strays_of([loss], values):
        warn(
            f"the loss does not depend on {', '.join(map(repr, strays))}, so that"
            " gradient is zero. Writing an expression such as x[:, 0] again makes a new value:"
            " pass the one that the loss was computed from, or take the gradient by x"
        )


def _gradient_site(site: Site) -> Site:
    return Site(f"{site.label} gradient", site.place, context=site.context)


def _check(loss: Value, values: Sequence[Value]) -> None:
    if not isinstance(loss, Value) or loss.size != 1 or loss.dtype not in dtypes.FLOATS:
        raise Error("the loss must be a single float: take its sum or its mean")
    check_floats(values, "values to differentiate by")


def check_floats(values: Sequence[Value], what: str) -> None:
    if not isinstance(values, list | tuple) or not all(isinstance(x, Value) for x in values):
        raise Error(f"expected a list of {what}")
    for value in values:
        if value.dtype not in dtypes.FLOATS:
            raise Error(f"{value.site.label} is {value.dtype}, and only floats have gradients")
