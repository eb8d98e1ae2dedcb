"""Several calls of a plan for several contexts as one, which is how `program.loop` runs there."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import TypeVar

from graphc.artifact import (
    MAIN_STREAM,
    Binding,
    Boundary,
    Queue,
    Schedule,
    Span,
    Step,
    Transfer,
    Use,
)
from graphc.schedule.races import with_waits

_S = TypeVar("_S", bound=Schedule)


def unrolled(plan: _S, count: int, stacked: Container[str]) -> _S:
    """Return `count` calls in a row. The `stacked` inputs and all outputs get a first axis.

    Each call copies its slices, so its kernels and their arguments are the plan's own.
    """
    regions = list(plan.regions)

    def stack_of(binding: Binding, pairs: list[tuple[int, int]]) -> Binding:
        numbers: list[int | None] = []
        for own in binding.regions:
            numbers.append(None if own is None else len(regions))
            if own is not None:
                pairs.append((own, len(regions)))
                regions.append(regions[own]._replace(nbytes=count * regions[own].nbytes))
                regions[own] = regions[own]._replace(use=Use.SCRATCH, key=f"slice {own}")
        split = binding.split and (binding.split[0] + 1, binding.split[1])
        return Binding(tuple(numbers), binding.contexts, split)

    def copies(pairs: list[tuple[int, int]], call: int, is_input: bool) -> list[Step]:
        steps: list[Step] = []
        for own, stack in pairs:
            _, key, context, nbytes = regions[own]
            ends = (Span(stack, call * nbytes, nbytes),), (Span(own, 0, nbytes),)
            reads, writes = ends if is_input else ends[::-1]
            steps += [Transfer(Queue(context, MAIN_STREAM), (), reads, writes, key)] * bool(nbytes)
        return steps

    feeds, drains = list[tuple[int, int]](), list[tuple[int, int]]()
    inputs = {name: stack_of(x, feeds) if name in stacked else x for name, x in plan.inputs.items()}
    outputs = tuple(stack_of(binding, drains) for binding in plan.outputs)
    ends = [
        Boundary(
            queue,
            (),
            (),
            tuple(
                Span(n, 0, x.nbytes) for n, x in enumerate(regions) if x.context == queue.context
            ),
        )
        for queue in dict.fromkeys(x.queue for x in plan.steps if isinstance(x, Boundary))
    ]
    work = [step for step in plan.steps if not isinstance(step, Boundary)]
    calls = (
        x for n in range(count) for x in (*copies(feeds, n, True), *work, *copies(drains, n, False))
    )
    return replace(
        plan,
        regions=tuple(regions),
        steps=tuple(with_waits([*ends, *calls, *ends])),
        inputs=inputs,
        outputs=outputs,
        output_types=tuple(x._replace(shape=(count, *x.shape)) for x in plan.output_types),
    )
