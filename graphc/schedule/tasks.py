"""Tasks: the launches and transfers of a placed graph, and what each must wait for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphc.fusion.fuser import FusedGraph
from graphc.fusion.fusion import Fusion
from graphc.ir.op import Kind
from graphc.kernels.config import KernelConfig
from graphc.kernels.registry import choose_config
from graphc.kernels.source import DeviceFunction
from graphc.loops.op import Loop
from graphc.ops.creation import State
from graphc.schedule.cost import Target, fusion_seconds, transfer_seconds
from graphc.schedule.place import Placement, pinned_input


class Replica(NamedTuple):
    """A node's value on one context."""

    node: int
    context: int


@dataclass(eq=False)
class Task:
    """A launch of `bodies`; or, with none, a transfer from `reads[0]` to `writes[0]`.

    A task that `replays` a loop has no bodies either.
    """

    context: int
    bodies: list[DeviceFunction]
    reads: list[Replica]
    writes: list[Replica]
    seconds: float
    after: list[Task] = field(default_factory=list)
    replays: Fusion | None = None

    @property
    def is_transfer(self) -> bool:
        return not self.bodies and self.replays is None

    @property
    def tiles(self) -> int:
        return sum(body.config.tiles for body in self.bodies)


def make_tasks(fused: FusedGraph, placement: Placement, targets: Sequence[Target]) -> list[Task]:
    """A task for each fusion, in order, preceded by the transfers of what it lacks."""
    dag = fused.computation.dag
    updated = {node: name for name, node in fused.computation.updates.items()}
    writers: dict[Replica, Task] = {}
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

    for fusion in fused.fusions:
        context = placement.fusions[fusion]
        target = targets[context]
        reads, writes = (
            [Replica(node, context) for node in nodes] for nodes in (fusion.reads, fusion.writes)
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
                add(Task(context, [], [Replica(wanted.node, origin)], [wanted], seconds))
        seconds = target.speed.launch + fusion_seconds(fusion, target.speed)
        if isinstance(fusion.anchor, Loop) and not isinstance(fusion.anchor.strategy, KernelConfig):
            add(Task(context, [], reads, writes, seconds, replays=fusion))
        else:
            body = DeviceFunction(fusion, choose_config(fusion, target.card, target.winners))
            add(Task(context, [body], reads, writes, seconds))
        origins |= dict.fromkeys(fusion.writes, context)
    return tasks
