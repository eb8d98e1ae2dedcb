"""Making further outputs of the values to print."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ops.branching import condition_of
from graphc.ops.core import Builder, Value
from graphc.ops.passing import where
from graphc.ops.printing import Print
from graphc.ops.scan import Scan, ScanParts
from graphc.passes.rewrite import Replacement, rewrite_nodes

MOST_WHILE_STEPS = 100  # that print


class Printout(NamedTuple):
    """One `Print`. Its two outputs, stacked by its scans, are its values and whether to print."""

    label: str
    node: int
    scans: tuple[tuple[int, bool], ...] = ()  # from the outermost: its node, and whether reversed


def with_printouts(computation: Computation) -> tuple[Computation, list[Printout]]:
    dag, found = computation.dag, dict[Printout, list[Value]]()

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Replacement:
        if isinstance(op := dag[node].op, Print):
            found[Printout(op.label, node)] = [*operands, graph.ones((), dtypes.BOOL)][:2]
            return operands[0]
        if not isinstance(op, Scan):
            return None
        inside = [x for x, pair in found.items() if any(op.loop in each.loops for each in pair)]
        values = [value for each in inside for value in found.pop(each)]
        results, stacks = _stacked(ScanParts.of(graph, op, operands), values)
        for each, *pair in zip(inside, stacks[::2], stacks[1::2], strict=True):
            found[each._replace(scans=((node, op.reverse), *each.scans))] = pair
        return results

    if not computation.has(Print):
        return computation, []
    draft = rewrite_nodes(computation, rule)
    draft.outputs += [value for pair in found.values() for value in pair]
    return draft.finish(), list(found)


def _stacked(loop: ScanParts, values: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """Return a scan's own results, and these values in its steps."""
    if condition_of(loop) is None:
        count = len(loop.inits + loop.ys)
        loop.ys += values
        results = loop.finish()
        return results[:count], results[count:]
    is_now = loop.graph.arange(MOST_WHILE_STEPS) == loop.step()
    for x in values:
        stack = loop.carry(loop.graph.zeros((MOST_WHILE_STEPS, *x.shape), x.dtype))
        loop.nexts.append(where(is_now.reshape(-1, *[1] * x.ndim), x, stack))
    return loop.finish_with(len(values))
