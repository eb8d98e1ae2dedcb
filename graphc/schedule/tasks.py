"""Tasks: the launches and transfers of a placed graph, and what each must wait for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphc.ir.op import Kind
from graphc.kernels.choose import choose_layout
from graphc.kernels.layout import Layout
from graphc.kernels.source import Body
from graphc.ops.creation import State
from graphc.ops.loop import Loop
from graphc.passes.fuse import Fused
from graphc.passes.part import Part
from graphc.schedule.cost import Target, part_seconds, transfer_seconds
from graphc.schedule.place import Placement, pinned_input


class Copy(NamedTuple):
    """A node's value on one context."""

    node: int
    context: int


@dataclass(eq=False)
class Task:
    """A launch of `bodies`; or, with none, a transfer from `reads[0]` to `writes[0]`.

    A task that `replays` a loop has no bodies either.
    """

    context: int
    bodies: list[Body]
    reads: list[Copy]
    writes: list[Copy]
    seconds: float
    after: list[Task] = field(default_factory=list)
    replays: Part | None = None

    @property
    def is_transfer(self) -> bool:
        return not self.bodies and self.replays is None

    @property
    def tiles(self) -> int:
        return sum(body.layout.tiles for body in self.bodies)


def make_tasks(fused: Fused, placement: Placement, targets: Sequence[Target]) -> list[Task]:
    """A task for each part, in order, preceded by the transfers of what it lacks."""
    dag = fused.computation.dag
    updated = {node: name for name, node in fused.computation.updates.items()}
    writers: dict[Copy, Task] = {}
    origins: dict[int, int] = {}
    old_readers: dict[tuple[str, int], list[Task]] = defaultdict(list)
    tasks = []

    def add(task: Task) -> None:
        task.after += [writers[each] for each in task.reads if each in writers]
        for node, context in task.writes:
            if not task.is_transfer and node in updated:
                task.after += old_readers[updated[node], context]
        for node, context in task.reads:
            if isinstance(op := dag[node].op, State):
                old_readers[op.key, context].append(task)
        writers.update(dict.fromkeys(task.writes, task))
        tasks.append(task)

    for part in fused.parts:
        context = placement.parts[part]
        target = targets[context]
        reads, writes = (
            [Copy(node, context) for node in nodes] for nodes in (part.reads, part.writes)
        )
        for wanted in reads:
            op = dag[wanted.node].op
            if isinstance(op, State):
                origin = placement.states[op.key]
            elif (pin := pinned_input(dag[wanted.node])) is not None:
                origin = pin
            else:
                origin = context if op.kind is Kind.STORED else origins[wanted.node]
            if origin != context and wanted not in writers:
                seconds = transfer_seconds(dag[wanted.node].type.nbytes, targets[origin], target)
                add(Task(context, [], [Copy(wanted.node, origin)], [wanted], seconds))
        seconds = target.speed.launch + part_seconds(part, target.speed)
        if isinstance(part.anchor, Loop) and not isinstance(part.anchor.way, Layout):
            add(Task(context, [], reads, writes, seconds, replays=part))
        else:
            body = Body(part, choose_layout(part, target.card, target.winners))
            add(Task(context, [body], reads, writes, seconds))
        origins |= dict.fromkeys(part.writes, context)
    return tasks
