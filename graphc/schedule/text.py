"""A plan as people read it."""

from __future__ import annotations

from collections.abc import Iterator

from graphc.errors import byte_count
from graphc.ir.dag import Node
from graphc.loops.op import Loop
from graphc.loops.persistent import PersistentConfig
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
    fusions = [step.fusion for step in plan.steps if isinstance(step, Repeat)]
    fusions += [
        body.fusion for step in plan.steps if isinstance(step, Kernel) for body in step.bodies
    ]
    strategies = (fusion.anchor.strategy for fusion in fusions if isinstance(fusion.anchor, Loop))
    return [f"{strategy}, because {strategy.reason}" for strategy in strategies]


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
        fusion = step.fusion
        nodes = map(fusion.dag.__getitem__, fusion.reads + fusion.writes)
        yield from zip(step.reads + step.writes, nodes, strict=True)
    elif isinstance(step, Kernel):
        for fusion in (body.fusion for body in step.bodies):
            yield from (
                (step.spans[node], fusion.dag[node]) for node in fusion.reads + fusion.writes
            )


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
        loop = step.fusion.anchor
        assert isinstance(loop, Loop)
        yield f"{step.fusion.dag[step.fusion.group.members[0]].site.label}: {loop.strategy}"
        yield f"because {loop.strategy.reason}"
        for inner in step.turn:
            first, *rest = _work_lines(plan, inner)
            yield from (first, *(f"    {line}" for line in rest))
        return
    yield f"{step.name} <<<{step.code.blocks}, {step.code.threads}>>>"
    for body in step.bodies:
        yield f"{', '.join(body.labels)}: {body.config}"
        if isinstance(body.config, PersistentConfig):
            yield f"  because {body.config.reason}"
            for number, stage in enumerate(body.config.stages):
                for each in stage:
                    yield f"  stage {number}, {', '.join(each.placed.labels)}: {each.placed.config}"
        for verb, nodes in (("reads ", body.fusion.reads), ("writes", body.fusion.writes)):
            for node in nodes:
                yield f"  {verb} {_buffer(plan, step.spans[node], body.fusion.dag[node])}"


def _buffer(plan: Plan, span: Span, node: Node, with_offset: bool = True) -> str:
    region = plan.regions[span.region]
    if region.use in (Use.INPUT, Use.STATE):
        return f"{region.key} {node.type}"
    where = f"output {region.key}" if region.use is Use.OUTPUT else f"{region.key}+{span.offset}"
    return f"{node.site.label} {node.type}" + f" at {where}" * with_offset
