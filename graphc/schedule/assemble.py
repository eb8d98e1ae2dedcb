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
    Exchange,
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
from graphc.fusion.fusion import Fusion
from graphc.ir.sharding import REPLICATED, Sharding, Split
from graphc.kernels.source import KernelCode, arguments_of, structure_of
from graphc.ops.spmd import Collective
from graphc.passes.guard import FLAG_OUTPUTS
from graphc.schedule.cost import Target
from graphc.schedule.launches import share_launches
from graphc.schedule.memory import MemoryMap
from graphc.schedule.origins import Kernel, Origins
from graphc.schedule.place import Placement
from graphc.schedule.plan import Plan
from graphc.schedule.streams import Slot, Timeline
from graphc.schedule.tasks import PlacedNode, Task, make_tasks, strategy_of
from graphc.spmd.partition import Optimized

_NOTHING = Span(0, 0, 0)  # for an empty shard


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
    outputs = outputs[: len(sharded.outputs)] if sharded else outputs  # less the last token
    touched = {copy.context for task in tasks for copy in task.reads + task.writes}
    used = sorted(touched.union(outputs)) or [0]
    timeline = Timeline(tasks, targets, used, overlaps)
    memory = MemoryMap(computation, timeline, placement.states, outputs)
    builder = _StepBuilder(fused, memory, targets, first_number)
    steps = tuple(map(builder.step, timeline.slots))
    inputs, states = (_bindings(memory.regions, use) for use in (Use.INPUT, Use.STATE))
    if sharded:
        inputs = _with_splits(inputs, sharded.storage.inputs)
        states = _with_splits(states, sharded.storage.states)
    results, types = _outputs(list(_bindings(memory.regions, Use.OUTPUT).values()), optimized)
    first_flag = len(results) - FLAG_OUTPUTS * bool(optimized.faults)
    return Plan(
        contexts=tuple(ContextSpec(target.name, target.card.arch) for target in targets),
        regions=tuple(memory.regions),
        steps=steps,
        inputs=inputs,
        states=states,
        updated=sharded.updated if sharded else tuple(computation.updates),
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
        if task.exchanges:
            return self._exchange(queue, slot.waits, task, task.exchanges)
        if task.is_transfer:
            node = self._dag[task.reads[0].node]
            ends = (memory.spans[task.reads[0]],), (memory.spans[task.writes[0]],)
            return Transfer(queue, slot.waits, *ends, f"{node.site.label} {node.type}")
        spans = {copy.node: memory.spans[copy] for copy in task.reads + task.writes}
        return self._work(queue, slot.waits, task, spans)

    def _exchange(self, queue: Queue, waits: tuple[int, ...], task: Task, fusion: Fusion) -> Step:
        op, spans = fusion.leader, self._memory.spans
        assert isinstance(op, Collective)
        sent = (PlacedNode(x, task.context) for x in self._dag.operands(fusion.group.leader))
        reads = tuple(spans.get(x, _NOTHING) for x in sent)[
            : len(op.routes) + op.routes[0].is_ragged
        ]
        writes = tuple(spans[x] for x in task.writes[: len(op.routes)])
        return Exchange(queue, waits, reads, writes, op.routes, op.labels)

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


def _with_splits(
    own: Mapping[str, Binding], shardings: Mapping[str, Sharding]
) -> dict[str, Binding]:
    """Return a rank's bindings with all the ranks' sizes. It may not touch its own shard."""
    unused = Binding((None,), (0,))
    return {
        name: own.get(name, unused)._replace(split=_split_of(x)) for name, x in shardings.items()
    }


def _outputs(
    own: Sequence[Binding], optimized: Optimized
) -> tuple[list[Binding], list[OutputType]]:
    """Return each whole output's binding and type. Later passes keep the bytes, not the shapes."""
    computation, sharded = optimized.computation, optimized.sharded
    shardings = sharded.outputs if sharded else [REPLICATED] * len(own)
    types = []
    for node, sharding in zip(computation.outputs, shardings, strict=False):
        type_ = computation.dag[node].type
        shape = (
            sharding.whole_shape(type_.extents) if isinstance(sharding, Split) else type_.extents
        )
        types.append(OutputType(type_.dtype.name, shape))
    return [x._replace(split=_split_of(y)) for x, y in zip(own, shardings, strict=True)], types


def _split_of(sharding: Sharding) -> tuple[int, tuple[int, ...]] | None:
    return (sharding.axis, sharding.sizes) if isinstance(sharding, Split) else None
