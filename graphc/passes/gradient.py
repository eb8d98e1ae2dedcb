"""Reverse-mode differentiation. It adds ordinary nodes, so it can be applied again."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.op import Op
from graphc.ir.site import Site
from graphc.ops.creation import ones_like, zeros_like
from graphc.ops.operation import located
from graphc.ops.recomputing import Again, computed_again, with_twins
from graphc.ops.recurrence import Pick, Recurrence, Scan
from graphc.ops.scan import finish_for_gradients
from graphc.ops.value import Value

_Terms = Iterable[tuple[Value, Value]]  # values, each with a part of its gradient


@located
def grad(loss: Value, values: Sequence[Value]) -> list[Value]:
    """The gradient of a scalar `loss` with respect to each of `values`."""
    found = gradients(loss, values)
    return [found[value] if value in found else zeros_like(value) for value in values]


def gradients(loss: Value, values: Sequence[Value]) -> dict[Value, Value]:
    """Like `grad`, but without the values that no gradient reaches."""
    _check(loss, values)
    alike = {value: with_twins(value) for value in values}
    found = _pull_back([(loss, ones_like(loss))], [x for each in alike.values() for x in each])
    terms = {value: [found[x] for x in each if x in found] for value, each in alike.items()}
    return {value: functools.reduce(operator.add, each) for value, each in terms.items() if each}


def _pull_back(
    seeds: _Terms, values: Sequence[Value], stops: Container[int] = ()
) -> dict[Value, Value]:
    """The gradients of `values`, from those of later ones. Nothing flows on from the `stops`."""
    terms: dict[Value, list[Value]] = defaultdict(list)
    for value, term in seeds:
        terms[value].append(term)
    if not values:
        return {}
    graph, dag = values[0].graph, values[0].graph.dag
    affected = dag.affected_by(value.node for value in values)
    between = [node for node in dag.back_to(stops, (x.node for x in terms)) if node in affected]
    totals: dict[Value, Value] = {}
    picked: dict[Value, dict[int, Value]] = defaultdict(dict)  # the gradients of a scan's results
    sites: dict[Site, Site] = {}
    regions, again = graph.recomputed, functools.cache(functools.partial(computed_again, graph))

    def is_wanted(value: Value) -> bool:
        return value.node in affected and value.dtype in dtypes.FLOATS

    for out in (graph.values[node] for node in reversed(between)):
        if out not in terms and out not in picked:
            continue
        with graph.building(sites.setdefault(out.site, _gradient_site(out.site))):
            op, operands = out.op, out.operands
            if isinstance(op, Scan):
                found = _through_scan(out, op, picked.pop(out), affected)
            else:
                total = totals[out] = functools.reduce(operator.add, terms.pop(out))
                if out.node in stops:
                    continue
                if isinstance(op, Pick):
                    earlier = picked[operands[0]].get(op.number)
                    picked[operands[0]][op.number] = total if earlier is None else earlier + total
                    continue
                nodes = None if out.loops else next((x for x in regions if out.node in x), None)
                twins = {} if nodes is None else again(nodes)
                seen = [twins.get(x, x) for x in (out, *operands)]
                wanted = ((slot, x) for slot, x in enumerate(operands) if is_wanted(x))
                found = [(x, _through_op(op, slot, total, *seen)) for slot, x in wanted]
            for operand, term in found:
                if term is not None and is_wanted(operand):
                    terms[operand].append(term)
    return {value: totals[value] for value in values if value in totals}


def _through_op(op: Op, slot: int, grad: Value, out: Value, *operands: Value) -> Any:
    if (term := op.gradient(slot, grad, out, *operands)) is not NotImplemented:
        return term
    own = grad.graph.apply(Again(), operands[slot])  # the same value may fill several slots
    expanded = op.expanded(*operands[:slot], own, *operands[slot + 1 :])
    return _pull_back([(expanded, grad)], [own], {x.node for x in (own, *operands)}).get(own)


def _through_scan(
    scan: Value, op: Scan, grads: Mapping[int, Value], affected: Container[int]
) -> _Terms:
    """A scan the other way, whose step repeats the forward one and differentiates that.

    The repetition needs only the saved carries, so `passes.hoist` makes large products of it.
    """
    graph = scan.graph
    forward = Recurrence.of(graph, op, scan.operands)
    backward = Recurrence(graph, graph.next_name("scan"), op.length, not op.reverse)
    saved = [graph.apply(Pick(len(forward.ys) + n), scan) for n in range(op.carries)]
    entering = list(map(backward.slice_of, saved))

    def again(value: Value) -> Value | None:
        if (number := forward.number_of(value)) is not None:
            return entering[number]
        return backward.step() if forward.is_step(value) else None

    copies = forward.copy(forward.nexts + forward.ys, again)
    floats = [n for n, init in enumerate(forward.inits) if init.dtype in dtypes.FLOATS]
    slices = [x for x in forward.body() if forward.is_slice(x) and x.dtype in dtypes.FLOATS]
    slices = [x for x in slices if x.operands[0].node in affected]
    outside = forward.captured()
    captured = [x for x in outside if x.dtype in dtypes.FLOATS and x.node in affected]

    flowing = [
        backward.carry(grads[n] if n in grads else zeros_like(forward.inits[n])) for n in floats
    ]
    seeds = [(copies[forward.nexts[n]], each) for n, each in zip(floats, flowing, strict=True)]
    seeds += [
        (copies[y], backward.slice_of(grads[n]))
        for n, y in enumerate(forward.ys, op.carries)
        if n in grads
    ]
    sources = [*(entering[n] for n in floats), *map(copies.__getitem__, slices), *captured]
    found = _pull_back(seeds, sources, {value.node for value in sources + outside})

    backward.nexts = [found.get(x, zeros_like(x)) for x in sources[: len(floats)]]
    captured = [x for x in captured if x in found]
    slices = [x for x in slices if copies[x] in found]
    sums = [backward.carry(zeros_like(x)) for x in captured]
    backward.nexts += [total + found[x] for total, x in zip(sums, captured, strict=True)]
    backward.ys = [found[copies[x]] for x in slices]
    targets = [*(forward.inits[n] for n in floats), *captured, *(x.operands[0] for x in slices)]
    return list(zip(targets, finish_for_gradients(backward, flowing + sums), strict=False))


def _gradient_site(site: Site) -> Site:
    return Site(f"{site.label} gradient", site.place, context=site.context)


def _check(loss: Value, values: Sequence[Value]) -> None:
    if not isinstance(loss, Value) or loss.size != 1 or loss.dtype not in dtypes.FLOATS:
        raise Error("the loss must be a single float: take its sum or its mean")
    if not isinstance(values, list | tuple) or not all(isinstance(x, Value) for x in values):
        raise Error("expected a list of values to differentiate by")
    for value in values:
        if value.dtype not in dtypes.FLOATS:
            raise Error(f"{value.site.label} is {value.dtype}, and only floats have gradients")
