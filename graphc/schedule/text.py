"""A plan as people read it."""

from __future__ import annotations

from collections.abc import Iterator

from graphc.errors import byte_count
from graphc.ir.dag import Node
from graphc.kernels.persistent import PersistentLayout
from graphc.ops.loop import Loop
from graphc.schedule.plan import Boundary, Kernel, Plan, Repeat, Span, Step, Transfer, Use


def describe(plan: Plan) -> str:
    counts = [_counted(len(plan.kernels), "kernel")]
    counts += [_counted(len(plan.transfers), "transfer")] if plan.transfers else []
    time = f"{plan.predicted_seconds * 1e6:,.0f} µs"
    if all(target.speed.card is None for target in plan.targets):
        time += " in NumPy on the CPU, which says nothing of a GPU"
    lines = [f"{' and '.join(counts)}, predicted to take {time}"]
    for number, target in enumerate(plan.targets):
        uses = ", ".join(
            f"{use.value} {byte_count(n)}" for use in Use if (n := plan.nbytes(number, use))
        )
        limit = "" if target.memory_limit is None else f" of {byte_count(target.memory_limit)}"
        memory = f"{byte_count(plan.nbytes(number))}{limit} ({uses})" if uses else "unused"
        how = "planned for" if target.speed.card else "where NumPy stands in for the kernels of"
        lines += ["", f"{target.name}, {how} {target.card.arch}: {memory}"]
        for position, step in enumerate(plan.steps):
            if step.lane.context == number:
                lines += _step_lines(plan, position, step)
    return "\n".join(lines)


def describe_loops(plan: Plan) -> list[str]:
    """How each outermost loop runs, and why."""
    parts = [step.part for step in plan.steps if isinstance(step, Repeat)]
    parts += [body.part for step in plan.steps if isinstance(step, Kernel) for body in step.bodies]
    ways = (part.anchor.way for part in parts if isinstance(part.anchor, Loop))
    return [f"{way}, because {way.reason}" for way in ways]


def largest_buffers(plan: Plan, context: int, count: int = 5) -> list[str]:
    found = {
        (span.nbytes, _buffer(plan, span, node, with_offset=False))
        for step in plan.steps
        if step.lane.context == context
        for span, node in _buffers_of(step)
    }
    return [f"{byte_count(nbytes)}  {text}" for nbytes, text in sorted(found, reverse=True)[:count]]


def _buffers_of(step: Step) -> Iterator[tuple[Span, Node]]:
    if isinstance(step, Repeat):
        part = step.part
        nodes = map(part.dag.__getitem__, part.reads + part.writes)
        yield from zip(step.reads + step.writes, nodes, strict=True)
    elif isinstance(step, Kernel):
        for part in (body.part for body in step.bodies):
            yield from ((step.spans[node], part.dag[node]) for node in part.reads + part.writes)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _step_lines(plan: Plan, position: int, step: Step) -> Iterator[str]:
    order = f", on stream {step.lane.stream}" if step.lane.stream else ""
    order += f", after {', '.join(f'#{each}' for each in step.waits)}" if step.waits else ""
    if isinstance(step, Boundary):
        if step.waits:
            yield f"  #{position} end{order}"
        elif any(position in other.waits for other in plan.steps):
            yield f"  #{position} begin"
    elif isinstance(step, Transfer):
        yield f"  #{position} transfer {step.label} from {step.source}{order}"
    elif isinstance(step, Kernel | Repeat):
        first, *rest = _work_lines(plan, step)
        yield f"  #{position} {first}{order}"
        yield from (f"      {line}" for line in rest)


def _work_lines(plan: Plan, step: Kernel | Repeat) -> Iterator[str]:
    if isinstance(step, Repeat):
        loop = step.part.anchor
        assert isinstance(loop, Loop)
        yield f"{step.part.dag[step.part.group.members[0]].site.label}: {loop.way}"
        yield f"because {loop.way.reason}"
        for inner in step.turn:
            first, *rest = _work_lines(plan, inner)
            yield from (first, *(f"    {line}" for line in rest))
        return
    yield f"{step.name} <<<{step.code.blocks}, {step.code.threads}>>>"
    for body in step.bodies:
        yield f"{', '.join(body.labels)}: {body.layout}"
        if isinstance(body.layout, PersistentLayout):
            yield f"  because {body.layout.reason}"
            for number, stage in enumerate(body.layout.stages):
                for each in stage:
                    yield f"  stage {number}, {', '.join(each.placed.labels)}: {each.placed.layout}"
        for verb, nodes in (("reads ", body.part.reads), ("writes", body.part.writes)):
            for node in nodes:
                yield f"  {verb} {_buffer(plan, step.spans[node], body.part.dag[node])}"


def _buffer(plan: Plan, span: Span, node: Node, with_offset: bool = True) -> str:
    region = plan.regions[span.region]
    if region.use in (Use.INPUT, Use.STATE):
        return f"{region.key} {node.type}"
    where = f"output {region.key}" if region.use is Use.OUTPUT else f"{region.key}+{span.offset}"
    return f"{node.site.label} {node.type}" + f" at {where}" * with_offset
