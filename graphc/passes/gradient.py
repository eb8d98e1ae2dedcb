"""Reverse-mode differentiation. It adds ordinary nodes, so it can be applied again."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.site import Site
from graphc.ops.creation import ones_like, zeros_like
from graphc.ops.operation import located
from graphc.ops.value import Value


@located
def grad(loss: Value, values: Sequence[Value]) -> list[Value]:
    """The gradient of a scalar `loss` with respect to each of `values`."""
    found = gradients(loss, values)
    return [found[value] if value in found else zeros_like(value) for value in values]


def gradients(loss: Value, values: Sequence[Value]) -> dict[Value, Value]:
    """Like `grad`, but without the values that no gradient reaches."""
    _check(loss, values)
    graph, dag = loss.graph, loss.graph.dag
    affected = dag.affected_by(value.node for value in values)
    between = [graph.values[node] for node in dag.needed_by([loss.node]) if node in affected]
    terms: dict[Value, list[Value]] = defaultdict(list, {loss: [ones_like(loss)]})
    totals: dict[Value, Value] = {}
    sites: dict[Site, Site] = {}
    for out in reversed(between):
        if out not in terms:
            continue
        with graph.building(sites.setdefault(out.site, _gradient_site(out.site))):
            total = totals[out] = functools.reduce(operator.add, terms.pop(out))
            operands = out.operands
            for slot, operand in enumerate(operands):
                if operand.node in affected and operand.dtype in dtypes.FLOATS:
                    term = out.op.gradient(slot, total, out, *operands)
                    if term is not None:
                        terms[operand].append(term)
    return {value: totals[value] for value in values if value in totals}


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
