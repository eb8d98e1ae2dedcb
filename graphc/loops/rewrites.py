"""Rewriting scans as wholes: dropping what nothing uses, and making a scan of a whole program."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Input, State
from graphc.ops.scan import Scan, ScanParts
from graphc.passes.rewrite import Draft, Replacement, compiler_site, rewrite, rewrite_nodes
from graphc.passes.specialize import Repetition

# Takes a scan and the numbers of its results that are used. Gives at least those, anew.
ScanRule: TypeAlias = Callable[[ScanParts, Collection[int]], Mapping[int, Value]]


def rewrite_scans(computation: Computation, rule: ScanRule) -> Computation:
    """Replace each scan by what `rule` makes of it, inner ones first."""
    dag, live = computation.dag, set(computation.live_nodes())

    def node_rule(graph: Builder, node: int, operands: Sequence[Value]) -> Replacement:
        if not isinstance(op := dag[node].op, Scan):
            return None
        used = {dag[user].op.attributes["number"] for user in dag.users(node) if user in live}
        return rule(ScanParts.of(graph, op, operands), used)

    return rewrite_nodes(computation, node_rule).finish()


def prune_scans(computation: Computation) -> Computation:
    """Drop unused carries and ys, until no outer scan leaves an inner one with more to drop."""
    size = None
    while size != (size := len(computation.live_nodes())):
        computation = rewrite_scans(computation, _prune)
    return computation


def _prune(loop: ScanParts, used: Collection[int]) -> Mapping[int, Value]:
    shorter, numbers = pruned(loop, used)
    return dict(enumerate(loop.inits)) | dict(zip(numbers, shorter.finish(), strict=True))


def pruned(loop: ScanParts, used: Collection[int]) -> tuple[ScanParts, list[int]]:
    """Return a scan without what the `used` results do not need, and its results' old numbers."""
    count = len(loop.inits)
    ys = {number: y for number, y in enumerate(loop.ys, count) if number in used}
    needed, found = None, {number for number in used if number < count}
    while found != needed:
        needed = found
        roots = [*ys.values(), *(loop.nexts[number] for number in needed)]
        found = needed | {n for x in loop.body(roots) if (n := loop.number_of(x)) is not None}

    shorter = loop.emptied()
    changing = [n for n in sorted(found) if loop.number_of(loop.nexts[n]) != n]
    carries = dict(enumerate(loop.inits)) | {n: shorter.carry(loop.inits[n]) for n in changing}
    copies = loop.copy(roots, lambda x: None if (n := loop.number_of(x)) is None else carries[n])
    shorter.nexts = [copies[loop.nexts[number]] for number in changing]
    shorter.ys = [copies[y] for y in ys.values()]
    return shorter, [*changing, *ys]


def repeat(computation: Computation, repetition: Repetition, unstacked: int) -> Computation:
    """Wrap a program in a scan that carries its state. The last `unstacked` outputs are no ys."""
    graph = Builder()
    loop, keys = ScanParts(graph, "steps", repetition.steps, False, count=repetition.count), []

    def carried(op: State) -> Value:
        keys.append(op.key)
        return loop.carry(graph.apply(op))

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if isinstance(op, Input) and op.key in repetition.stacked:
            return loop.slice_of(graph.apply(Input(op.key, (loop.length, *op.shape), op.dtype)))
        if isinstance(op, State) and op.key in computation.updates:
            return leaves[op.key] if op.key in leaves else leaves.setdefault(op.key, carried(op))
        return None

    leaves: dict[str, Value] = {}
    draft = rewrite(computation, rule, into=graph)
    with graph.building(compiler_site("loop")):
        for key, new in draft.updates.items():
            if key not in leaves:
                carried(State(key, new.shape, new.dtype))
        loop.nexts = [draft.updates[key] for key in keys]
        stacked = len(draft.outputs) - unstacked
        loop.ys, flags = draft.outputs[:stacked], draft.outputs[stacked:]
        results = iter(loop.finish())
    updates = dict(zip(keys, itertools.islice(results, len(keys)), strict=True))
    last = {new: updates[key] for key, new in draft.updates.items()}
    return Draft(graph, [*results, *(last[flag] for flag in flags)], updates).finish()
