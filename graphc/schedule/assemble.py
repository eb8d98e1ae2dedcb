"""From a placement to a plan."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

from graphc.artifact import (
    Binding,
    Boundary,
    ContextSpec,
    Launch,
    OutputType,
    Queue,
    Region,
    Replay,
    Span,
    Step,
    Transfer,
    Use,
)
from graphc.fusion.fuser import FusedGraph
from graphc.ir.sharding import REPLICATED, Sharding, Split
from graphc.kernels.source import KernelCode, arguments_of, structure_of
from graphc.passes.guard import FLAG_OUTPUTS
from graphc.passes.shard import Optimized, shard_key
from graphc.schedule.cost import Target
from graphc.schedule.launches import share_launches
from graphc.schedule.memory import MemoryMap
from graphc.schedule.origins import Kernel, Origins
from graphc.schedule.place import Placement
from graphc.schedule.plan import Plan
from graphc.schedule.streams import Slot, Timeline
from graphc.schedule.tasks import Task, make_tasks, strategy_of


def assemble(
    optimized: Optimized,
    fused: FusedGraph,
    targets: Sequence[Target],
    first_number: int,
    placement: Placement,
    overlaps: bool = True,
) -> Plan:
    """Return the plan of a placed graph. Without `overlaps`, each context uses one stream."""
    computation, sharded = fused.computation, optimized.sharded
    tasks = share_launches(make_tasks(fused, placement, targets), targets)
    made_on = {
        node: context for fusion, context in placement.fusions.items() for node in fusion.writes
    }
    # An empty output has no kernel.
    pins = (computation.dag[node].site.context for node in computation.outputs)
    pinned = zip(computation.outputs, pins, strict=True)
    outputs = [made_on.get(node, int(pin or 0)) for node, pin in pinned]
    touched = {copy.context for task in tasks for copy in task.reads + task.writes}
    used = range(len(targets)) if sharded else sorted(touched.union(outputs)) or [0]
    timeline = Timeline(tasks, targets, used, overlaps)
    memory = MemoryMap(computation, timeline, placement.states, outputs)
    builder = _StepBuilder(fused, memory, targets, first_number)
    steps = tuple(map(builder.step, timeline.slots))
    inputs, states = (_bindings(memory.regions, use) for use in (Use.INPUT, Use.STATE))
    updated = list(computation.updates)
    if sharded:
        count = len(targets)
        inputs = _joined(inputs, sharded.storage.inputs, count)
        updated = [
            name
            for name in sharded.storage.states
            if any(shard_key(name, n) in computation.updates for n in range(count))
        ]
        states = _joined(states, sharded.storage.states, count)
    results, types = _outputs(list(_bindings(memory.regions, Use.OUTPUT).values()), optimized)
    first_flag = len(results) - FLAG_OUTPUTS * bool(optimized.faults)
    return Plan(
        contexts=tuple(ContextSpec(target.name, target.card.arch) for target in targets),
        regions=tuple(memory.regions),
        steps=steps,
        inputs=inputs,
        states=states,
        updated=tuple(updated),
        outputs=tuple(results[:first_flag]),
        output_types=tuple(types[:first_flag]),
        constants=memory.constants,
        faults=optimized.faults,
        flags=tuple(results[first_flag:]),
        transform=None,
        transformed=(),
        sizes=memory.sizes,
        targets=tuple(targets),
        origins=builder.origins,
        predicted_seconds=timeline.seconds,
    )


class _StepBuilder:
    """Turns slots into steps, and notes the origins of those."""

    def __init__(
        self, fused: FusedGraph, memory: MemoryMap, targets: Sequence[Target], first_number: int
    ) -> None:
        self._dag, self._memory, self._targets = fused.computation.dag, memory, targets
        self._codes: dict[Hashable, KernelCode] = {}  # by structure
        self._numbers, self.origins = itertools.count(first_number), Origins()

    def step(self, slot: Slot) -> Step:
        task, queue, memory = slot.task, slot.queue, self._memory
        if task is None:
            regions = enumerate(memory.regions)
            whole = (Span(n, 0, x.nbytes) for n, x in regions if x.context == queue.context)
            return Boundary(queue, slot.waits, (), tuple(whole))
        if task.is_transfer:
            node = self._dag[task.reads[0].node]
            ends = (memory.spans[task.reads[0]],), (memory.spans[task.writes[0]],)
            return Transfer(queue, slot.waits, *ends, f"{node.site.label} {node.type}")
        spans = {copy.node: memory.spans[copy] for copy in task.reads + task.writes}
        return self._work(queue, slot.waits, task, spans)

    def _work(
        self, queue: Queue, waits: tuple[int, ...], task: Task, spans: Mapping[int, Span]
    ) -> Launch | Replay:
        reads, writes = (tuple(spans[x.node] for x in each) for each in (task.reads, task.writes))
        kernels, loops = self.origins.kernels, self.origins.loops
        if fusion := task.replays:
            parts = strategy_of(fusion).unroll(fusion, spans, partial(self._work, queue, ()))
            loops.append(fusion)
            return Replay(queue, waits, reads, writes, len(loops) - 1, *parts)
        structure = structure_of(task.bodies), task.triggers_early
        if (code := self._codes.get(structure)) is None:
            code = KernelCode(task.bodies, next(self._numbers), task.triggers_early)
            self._codes[structure] = code
            self.origins.codes[code.name] = code
        kernels.append(Kernel(self._targets[queue.context].name, code, tuple(task.bodies), spans))
        arguments = tuple(spans[node] for node in arguments_of(task.bodies))
        return Launch(queue, waits, reads, writes, len(kernels) - 1, code.name, arguments)


def _bindings(regions: Sequence[Region], use: Use) -> dict[str, Binding]:
    numbers = defaultdict(list)
    for number, region in enumerate(regions):
        if region.use is use:
            numbers[region.key].append(number)
    return {
        key: Binding(tuple(own), tuple(regions[n].context for n in own))
        for key, own in numbers.items()
    }


def _joined(
    shards: Mapping[str, Binding], shardings: Mapping[str, Sharding], count: int
) -> dict[str, Binding]:
    """Return the bindings of whole arrays, whose shards the sharding pass made into leaves."""
    joined = {}
    for name, sharding in shardings.items():
        own = [shards.get(shard_key(name, number)) for number in range(count)]
        if any(own):
            regions = tuple(each.regions[0] if each else None for each in own)
            joined[name] = Binding(regions, tuple(range(count)), _split_of(sharding))
    return joined


def _outputs(
    shards: Sequence[Binding], optimized: Optimized
) -> tuple[list[Binding], list[OutputType]]:
    """Return each whole output's binding and type. Later passes keep the bytes, not the shapes."""
    computation, sharded = optimized.computation, optimized.sharded
    bindings, types, start = [], [], 0
    for sharding, count in sharded.outputs if sharded else [(REPLICATED, 1)] * len(shards):
        type_ = computation.dag[computation.outputs[start]].type
        shape = (
            sharding.whole_shape(type_.extents) if isinstance(sharding, Split) else type_.extents
        )
        types.append(OutputType(type_.dtype.name, shape))
        regions = tuple(each.regions[0] for each in shards[start : start + count])
        contexts = tuple(range(count)) if sharded else shards[start].contexts
        bindings.append(Binding(regions, contexts, _split_of(sharding)))
        start += count
    return bindings, types


def _split_of(sharding: Sharding) -> tuple[int, tuple[int, ...]] | None:
    return (sharding.axis, sharding.sizes) if isinstance(sharding, Split) else None
