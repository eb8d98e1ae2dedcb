"""A plan as people read it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphc.artifact import Boundary, Exchange, Launch, Replay, Schedule, Span, Transfer, Use
from graphc.errors import byte_count
from graphc.ir.dag import Node
from graphc.schedule.cost import Target
from graphc.schedule.origins import Origins
from graphc.schedule.tasks import strategy_of

_BUFFERS_SHOWN = 5


def summary(plan: Schedule) -> str:
    """Return the counts of a plan's kernels and transfers, in words."""
    counts = [_counted(len(plan.launches), "kernel")]
    counts += [_counted(len(plan.transfers), "transfer")] if plan.transfers else []
    counts += [_counted(len(plan.exchanges), "collective")] if plan.exchanges else []
    return " and ".join(counts)


def describe(plan: Schedule, origins: Origins, targets: Sequence[Target], seconds: float) -> str:
    """Return a plan's predicted time, and each context's memory and steps."""
    lines = [f"{summary(plan)}, {prediction(targets, seconds)}"]
    for number, target in enumerate(targets):
        lines += ["", *context_lines(plan, origins, number, target)]
    return "\n".join(lines)


def prediction(targets: Sequence[Target], seconds: float) -> str:
    is_numpy = all(target.speed.card is None for target in targets)
    remark = " in NumPy on the CPU, which says nothing of a GPU" * is_numpy
    return f"predicted to take {seconds * 1e6:,.0f} µs{remark}"


def context_lines(plan: Schedule, origins: Origins, number: int, target: Target) -> Iterator[str]:
    """Yield a line on a context's memory, and then its steps."""
    uses = ", ".join(
        f"{use.value} {byte_count(n)}" for use in Use if (n := plan.nbytes(number, use))
    )
    limit = "" if target.memory_limit is None else f" of {byte_count(target.memory_limit)}"
    memory = f"{byte_count(plan.nbytes(number))}{limit} ({uses})" if uses else "unused"
    how = "planned for" if target.speed.card else "where NumPy stands in for the kernels of"
    yield f"{target.name}, {how} {target.card.arch}: {memory}"
    for position, step in enumerate(plan.steps):
        if step.queue.context == number:
            yield from _step_lines(plan, origins, position)


def describe_loops(plan: Schedule, origins: Origins) -> list[str]:
    steps = (step for kind in (Replay, Launch) for step in plan.steps if isinstance(step, kind))
    strategies = (strategy_of(fusion) for step in steps for fusion in origins.fusions_of(step))
    return [f"{strategy}, because {strategy.reason}" for strategy in strategies if strategy]


def largest_buffers(plan: Schedule, origins: Origins, context: int) -> list[str]:
    found = set()
    for step in plan.steps:
        if isinstance(step, Launch | Replay) and step.queue.context == context:
            spans = origins.spans_of(step)
            found |= {
                (spans[node].nbytes, _buffer(plan, spans[node], x.dag[node], with_offset=False))
                for x in origins.fusions_of(step)
                for node in x.reads + x.writes
            }
    return [f"{byte_count(n)}  {text}" for n, text in sorted(found, reverse=True)[:_BUFFERS_SHOWN]]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _step_lines(plan: Schedule, origins: Origins, position: int) -> Iterator[str]:
    step = plan.steps[position]
    order = f", on stream {step.queue.stream}" if step.queue.stream else ""
    order += f", after {', '.join(f'#{each}' for each in step.waits)}" if step.waits else ""
    if isinstance(step, Boundary):
        if step.waits:
            yield f"  #{position} end{order}"
        elif any(position in other.waits for other in plan.steps):
            yield f"  #{position} begin"
    elif isinstance(step, Transfer):
        source = plan.contexts[plan.source_of(step)].name
        yield f"  #{position} transfer {step.label} from {source}{order}"
    elif isinstance(step, Exchange):
        yield f"  #{position} collective{order}"
        yield from (
            f"      {x.kind} of {label}" for x, label in zip(step.routes, step.labels, strict=True)
        )
    elif isinstance(step, Launch | Replay):
        first, *rest = _work_lines(plan, origins, step)
        yield f"  #{position} {first}{order}"
        yield from (f"      {line}" for line in rest)


def _work_lines(plan: Schedule, origins: Origins, step: Launch | Replay) -> Iterator[str]:
    if isinstance(step, Replay):
        strategy = strategy_of(fusion := origins.loops[step.number])
        yield f"{fusion.dag[fusion.group.members[0]].site.label}: {strategy}"
        yield f"because {strategy.reason}"
        for inner in step.first_iteration:
            first, *rest = _work_lines(plan, origins, inner)
            yield from (first, *(f"    {line}" for line in rest))
        return
    kernel = origins.kernels[step.number]
    yield f"{kernel.name} <<<{kernel.code.blocks}, {kernel.code.threads}>>>"
    for body in kernel.bodies:
        yield f"{', '.join(body.labels)}: {body.config}"
        yield from (f"  {line}" for line in body.config.details())
        for verb, nodes in (("reads ", body.fusion.reads), ("writes", body.fusion.writes)):
            for node in nodes:
                yield f"  {verb} {_buffer(plan, kernel.spans[node], body.fusion.dag[node])}"


def _buffer(plan: Schedule, span: Span, node: Node, with_offset: bool = True) -> str:
    region = plan.regions[span.region]
    if region.use in (Use.INPUT, Use.STATE):
        return f"{region.key} {node.type}"
    if region.use is Use.TRANSFORMED:
        return f"{node.site.label} {node.type}, transformed"
    where = f"output {region.key}" if region.use is Use.OUTPUT else f"{region.key}+{span.offset}"
    return f"{node.site.label} {node.type}" + f" at {where}" * with_offset
