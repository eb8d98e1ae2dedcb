"""Cutting a long loop's kernel into several launches, on a card that drives a display.

Such a card kills a kernel after about two seconds. Every stretch runs the code of the whole loop,
so the results have the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from graphc.card import Card
from graphc.ir import dims, dtypes
from graphc.loops.op import COUNT, FIRST, STEP, Sliced, apply_loop
from graphc.loops.outline import Outlined
from graphc.loops.persistent import PersistentConfig
from graphc.loops.row_loop import RowLoopConfig
from graphc.ops.core import Value
from graphc.ops.dynamic import run_time_size
from graphc.ops.slicing import concat, narrow

LONGEST_SECONDS = 0.2  # as predicted, which leaves room for a slower card

OneKernel: TypeAlias = PersistentConfig | RowLoopConfig


def apply_kernel(
    loop: Outlined, config: OneKernel, handing_on: Callable[[], OneKernel], card: Card
) -> list[Value]:
    """Run a loop as one kernel, or in stretches if a watchdog would kill that.

    `handing_on` plans the same loop, but returns every carry, for the next stretch to start from.
    """
    if card.has_watchdog and config.body.steps * config.step_seconds > LONGEST_SECONDS:
        return _in_stretches(loop, handing_on(), config)
    return apply_loop(loop.graph, config, loop.in_memory())


def _in_stretches(loop: Outlined, earlier: OneKernel, last: OneKernel) -> list[Value]:
    body, graph, dag = last.body, loop.graph, last.body.computation.dag
    operands = dict(zip(body.keys, loop.in_memory(), strict=True))
    sliced = {key for key, node in body.leaves.items() if isinstance(dag[node].op, Sliced)}
    keys = (*body.keys, FIRST) if STEP in body.leaves else body.keys

    @functools.cache  # so that equal stretches share a kernel
    def shortened(strategy: OneKernel, steps: int) -> OneKernel:
        return replace(strategy, body=replace(strategy.body, keys=keys, steps=steps))

    length = max(int(LONGEST_SECONDS / last.step_seconds), 1)
    firsts = range(0, body.steps, length)[:: -1 if body.reverse else 1]
    stacks: dict[int, list[Value]] = {}
    for first in firsts:
        steps = min(length, body.steps - first)
        strategy = shortened(last if first == firsts[-1] else earlier, steps)
        own = operands | {FIRST: graph.full((), first, dtypes.INT32)}
        if body.count is not None:
            count = dims.smaller(dims.positive_part(body.count - first), steps)
            own[COUNT] = run_time_size(graph, count)
        own |= {key: narrow(own[key].reshape(body.steps, -1), 0, first, steps) for key in sliced}
        results = apply_loop(graph, strategy, [own[key] for key in keys])
        operands |= zip(strategy.body.returned, results, strict=False)
        stacks[first] = results[len(strategy.body.returned) :]
    stretches = zip(*(stacks[first] for first in sorted(stacks)), strict=True)
    return [*(operands[key] for key in body.returned), *(concat(each, 0) for each in stretches)]
