"""From a placement to a plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from graphc.fusion.fuser import FusedGraph
from graphc.ir.sharding import Sharding, Split
from graphc.kernels.source import KernelCode, arguments_of, structure_of
from graphc.loops.replay import unroll
from graphc.passes.shard import Optimized, Sharded, piece_key
from graphc.schedule.cost import Target
from graphc.schedule.launches import share_launches
from graphc.schedule.memory import Memory
from graphc.schedule.place import Placement
from graphc.schedule.plan import (
    Binding,
    Boundary,
    Kernel,
    Plan,
    Region,
    Repeat,
    Span,
    Step,
    Transfer,
    Use,
)
from graphc.schedule.streams import Slot, Timeline
from graphc.schedule.tasks import Task, make_tasks


def assemble(
    optimized: Optimized,
    fused: FusedGraph,
    placement: Placement,
    targets: Sequence[Target],
    overlaps: bool = True,
) -> Plan:
    computation, sharded = fused.computation, optimized.sharded
    tasks = share_launches(make_tasks(fused, placement, targets), targets)
    made_on = {
        node: context for fusion, context in placement.fusions.items() for node in fusion.writes
    }
    # An empty output has no kernel.
    pins = (computation.dag[node].site.context for node in computation.outputs)
    outputs = [
        made_on.get(node, int(pin or 0))
        for node, pin in zip(computation.outputs, pins, strict=True)
    ]
    touched = {copy.context for task in tasks for copy in task.reads + task.writes}
    used = range(len(targets)) if sharded else sorted(touched.union(outputs)) or [0]
    timeline = Timeline(tasks, targets, used, overlaps)
    memory = Memory(computation, timeline, placement.states, outputs)
    codes: dict[Hashable, KernelCode] = {}
    steps = tuple(_step(slot, memory, fused, targets, codes) for slot in timeline.slots)
    bindings = {use: _bindings(memory.regions, use) for use in (Use.INPUT, Use.STATE, Use.OUTPUT)}
    inputs, states, pieces = bindings.values()
    results, updated = tuple(pieces.values()), frozenset(computation.updates)
    if sharded:
        count = len(targets)
        inputs = _joined(inputs, sharded.storage.inputs, count)
        updated = frozenset(
            name
            for name in sharded.storage.states
            if any(piece_key(name, n) in updated for n in range(count))
        )
        states = _joined(states, sharded.storage.states, count)
        results = _joined_outputs(results, sharded)
    return Plan(
        targets=tuple(targets),
        steps=steps,
        regions=tuple(memory.regions),
        inputs=inputs,
        states=states,
        outputs=results,
        updated=updated,
        constants=memory.constants,
        faults=optimized.faults,
        predicted_seconds=timeline.seconds,
    )


def _step(
    slot: Slot,
    memory: Memory,
    fused: FusedGraph,
    targets: Sequence[Target],
    codes: dict[Hashable, KernelCode],
) -> Step:
    task, context = slot.task, slot.lane.context
    order = slot.lane, targets[context].name, slot.waits
    if task is None:
        own = (Span(n, 0, x.nbytes) for n, x in enumerate(memory.regions) if x.context == context)
        return Boundary(*order, (), tuple(own))
    spans = {copy: memory.spans[copy] for copy in task.reads + task.writes}
    if task.is_transfer:
        node = fused.computation.dag[task.reads[0].node]
        label, source = f"{node.site.label} {node.type}", targets[task.reads[0].context].name
        return Transfer(*order, (spans[task.reads[0]],), (spans[task.writes[0]],), label, source)

    def work(task: Task, spans: Mapping[int, Span], waits: tuple[int, ...] = ()) -> Kernel | Repeat:
        reads, writes = (tuple(spans[x.node] for x in each) for each in (task.reads, task.writes))
        step = *order[:2], waits, reads, writes
        if task.replays:
            return Repeat(*step, task.replays, *unroll(task.replays, spans, work))
        if (structure := structure_of(task.bodies)) not in codes:
            codes[structure] = KernelCode(task.bodies, len(codes))
        arguments = tuple(spans[node] for node in arguments_of(task.bodies))
        return Kernel(*step, codes[structure], tuple(task.bodies), spans, arguments)

    return work(task, {copy.node: span for copy, span in spans.items()}, slot.waits)


def _bindings(regions: Sequence[Region], use: Use) -> dict[str, Binding]:
    numbers = defaultdict(list)
    for number, region in enumerate(regions):
        if region.use is use:
            numbers[region.key].append(number)
    return {
        key: Binding(tuple(own), tuple(regions[n].context for n in own), None)
        for key, own in numbers.items()
    }


def _joined(
    pieces: Mapping[str, Binding], shardings: Mapping[str, Sharding], count: int
) -> dict[str, Binding]:
    """The sharding pass made a leaf of every piece. Calls deal in whole arrays."""
    joined = {}
    for name, sharding in shardings.items():
        own = [pieces.get(piece_key(name, number)) for number in range(count)]
        if any(own):
            regions = tuple(each.regions[0] if each else None for each in own)
            joined[name] = Binding(regions, tuple(range(count)), _split_of(sharding))
    return joined


def _joined_outputs(pieces: Sequence[Binding], sharded: Sharded) -> tuple[Binding, ...]:
    joined = []
    for sharding, count in sharded.outputs:
        own, pieces = pieces[:count], pieces[count:]
        regions = tuple(each.regions[0] for each in own)
        joined.append(Binding(regions, tuple(range(count)), _split_of(sharding)))
    return tuple(joined)


def _split_of(sharding: Sharding) -> Split | None:
    return sharding if isinstance(sharding, Split) else None
