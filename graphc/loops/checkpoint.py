"""Checkpointing in time: a row loop's gradient recomputes the states, in place of loading them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphc.ir.dag import Computation, Dag
from graphc.loops.op import COUNT, FIRST, FORWARD, Loop, LoopBody, Sliced, apply_loop
from graphc.loops.row_loop import RowLoopConfig
from graphc.ops.core import Builder, Value
from graphc.ops.tuples import GetTupleElement
from graphc.passes.rewrite import Replacement, rewrite_nodes

LEAST_BYTES = 16 << 20  # smaller stacks cost less than two more forward passes


def recompute_states(computation: Computation) -> Computation:
    """Pair row loops with those that visit their stacked carries backwards, and drop the stacks."""
    dag, live = computation.dag, set(computation.live_nodes())
    configs = {node: config for node in sorted(live) if (config := _row_loop(dag, node))}
    readers: dict[int, tuple[int, RowLoopConfig]] = {}
    dropped: dict[int, set[int]] = {}
    for node, config in configs.items():
        sources = {dag.operands(x)[0] for x in dag.operands(node) if _is_result(dag, x)}
        for source in sources & configs.keys():
            bodies = configs[source].body, config.body
            stacks = _stacked_carries(computation, live, source, node, *bodies)
            is_free = node not in readers and source not in dropped and source not in readers
            if is_free and sum(dag[x].type.nbytes for x in stacks) >= LEAST_BYTES:
                paired = replace(config, body=_with_forward(*bodies, dag.operands(node), stacks))
                if paired.steps is not None:
                    readers[node] = source, paired
                    dropped[source] = {dag[x].op.attributes["number"] for x in stacks}
    given: dict[int, dict[str, Value]] = {}

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Replacement:
        if node not in readers and node not in dropped:
            return None
        config = configs[node]
        given[node] = own = dict(zip(config.body.keys, operands, strict=True))
        if node in readers:
            source, config = readers[node]
            own = own | {FORWARD + key: x for key, x in given[source].items()}
        body, gone = config.body, dropped.get(node, set())
        count = len(body.returned) + len(body.computation.outputs)
        kept = [n for n in range(count) if n not in gone]
        outputs = [
            body.computation.outputs[n - len(body.returned)] for n in kept[len(body.returned) :]
        ]
        config = replace(config, body=replace(body, computation=_giving(body, outputs)))
        results = apply_loop(graph, config, [own[key] for key in body.keys]) if kept else []
        # No one reads a dropped stack now. It has a stand-in so that the others keep their numbers.
        unread = {n: graph.zeros((), "bool") for n in gone}
        return unread | dict(zip(kept, results, strict=True))

    return rewrite_nodes(computation, rule).finish() if readers else computation


def _row_loop(dag: Dag, node: int) -> RowLoopConfig | None:
    match dag[node].op:
        case Loop(strategy=RowLoopConfig() as config) if not {FIRST, COUNT} & {*config.body.keys}:
            return config
    return None


def _is_result(dag: Dag, node: int) -> bool:
    return isinstance(dag[node].op, GetTupleElement)


def _stacked_carries(
    computation: Computation,
    live: set[int],
    source: int,
    reader: int,
    forward: LoopBody,
    backward: LoopBody,
) -> dict[int, str]:
    """Find the stacks of `source`'s carries that only `reader` visits, with each carry's key."""
    dag, found = computation.dag, dict[int, str]()
    if (forward.steps, forward.reverse) != (backward.steps, not backward.reverse):
        return {}
    step, sliced = forward.computation, backward.given(Sliced)
    carries = {node: key for key, node in forward.leaves.items() if key in forward.carries}
    fed = list(zip(backward.keys, dag.operands(reader), strict=True))
    for stack in (x for x in dag.users(source) if x in live and x not in computation.results):
        number = dag[stack].op.attributes["number"] - len(forward.returned)
        is_private = {x for x in dag.users(stack) if x in live} == {reader}
        is_sliced = all(backward.leaves.get(key) in sliced for key, x in fed if x == stack)
        if number >= 0 and is_private and is_sliced:
            emitted = step.dag.operands(step.outputs[number])[0]
            found |= {stack: carries[emitted]} if emitted in carries else {}
    return found


def _with_forward(
    made: LoopBody, read: LoopBody, operands: Sequence[int], stacks: dict[int, str]
) -> LoopBody:
    forward = replace(made, computation=_giving(made, []), returned=())
    needed = tuple(key for key in forward.keys if key in forward.leaves or key in forward.carries)
    fed = dict(zip(read.keys, operands, strict=True))
    recomputed = {key: stacks[x] for key, x in fed.items() if x in stacks}
    keys = (*(key for key in fed if key not in recomputed), *(FORWARD + key for key in needed))
    return replace(read, keys=keys, forward=replace(forward, keys=needed), recomputed=recomputed)


def _giving(body: LoopBody, outputs: Sequence[int]) -> Computation:
    return replace(body.computation, outputs=tuple(outputs))
