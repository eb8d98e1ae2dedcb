"""A submission of launches, captured once as a CUDA graph and replayed by every call."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeGuard

from graphc.artifact import (
    Exchange,
    Launch,
    Queue,
    Replay,
    Span,
    Step,
    Transfer,
    launches_in,
)
from graphc.runtime.context import Buffer, Submission
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.conditional import (
    COPY,
    capturing_while,
    copy_arguments,
    new_handle,
    while_calls,
)
from graphc.runtime.cuda.driver import checked
from graphc.runtime.cuda.functions import LoadedFunction
from graphc.runtime.cuda.grids import Share, in_turns
from graphc.runtime.cuda.nodes import CapturedNode, KernelNode, MemcpyNode

_MOST_INSTANCES = 4
_CALLS_REMEMBERED = 8
_LEAST_MEMCPY_BYTES = 256 << 10

CaptureExchange = Callable[[Exchange, Any], None]  # issues it on a stream, at fixed addresses
_Addresses = tuple[int, ...]  # of the regions that a submission uses


class LoadedKernels(NamedTuple):
    """One context's functions. With `overlaps`, a kernel starts before the last ends."""

    current: driver.Current
    functions: Mapping[str, LoadedFunction]
    overlaps: bool
    share: Share
    stop: int  # the address of the word that endless loops poll


def suits_copy_engines(step: Step) -> TypeGuard[Transfer]:
    """Whether it is a transfer of a fixed size, and so large that a kernel would hold others up."""
    is_fixed = isinstance(step, Transfer) and not step.row_bytes
    return is_fixed and step.reads[0].nbytes >= _LEAST_MEMCPY_BYTES


class CudaGraph:
    """A CUDA graph. Before a launch it patches the nodes whose inputs or outputs have moved.

    Memory is pooled, and a loop of calls soon meets the same addresses again. Those get an instance
    of the graph to themselves, which needs no patching. The caller makes the context current, to
    make it and to destroy it.
    """

    def __init__(
        self,
        submission: Submission,
        loaded: Mapping[int, LoadedKernels],
        exchange: CaptureExchange | None = None,
        placeholders: Mapping[int, Buffer] | None = None,
    ) -> None:
        """A large transfer is a memcpy node if both its regions have `placeholders`."""
        self._placeholders = placeholders or {}
        self._bindings, self._loaded, self._home = driver.load().bindings, dict(loaded), min(loaded)
        with_grids = {n: step for n, step in submission.items() if self._has_grid(step)}
        grids = {n: loaded[step.queue.context].share for n, step in with_grids.items()}
        self.grid_shares = frozenset(grids.values())
        made = defaultdict[int, list[Any]](list)
        self._graph, nodes = self._capture(in_turns(submission, grids), exchange, made)
        self._release(made)
        self._users = defaultdict[int, set[CapturedNode]](set)  # of each region
        for node in nodes:
            for region in node.regions:
                self._users[region].add(node)
        launched = [x for x in submission.values() if isinstance(x, Launch | Replay | Transfer)]
        self._written = {span.region for step in launched for span in step.writes}
        # The driver allows a graph with conditional nodes one instance, and NCCL counts on one.
        has_loops = any(isinstance(step, Replay) for step in launched)
        self._most_instances = 1 if exchange or has_loops else _MOST_INSTANCES
        self._blank = (0,) * len(self._users)
        # The least recently used comes first. An interrupt must never find an instance outside.
        self._instances = OrderedDict({self._blank: self._instantiate()})
        self._missed: deque[_Addresses] = deque(maxlen=_CALLS_REMEMBERED)

    def instance_for(self, regions: Sequence[Buffer]) -> Any:
        """Return the instance to launch on these regions; or None, after passing a failure on."""
        found = []
        for number in self._users:
            if (buffer := regions[number]).failures:
                for region in self._written:
                    regions[region].failures[:] = buffer.failures[:1]
                return None
            found.append(buffer.address)
        if (instance := self._instances.get(addresses := tuple(found))) is None:
            with self._loaded[self._home].current:
                instance = self._patched(addresses)
        self._instances.move_to_end(addresses)
        return instance

    def destroy(self) -> None:
        """Free the graph and its instances. The context must be idle."""
        for instance in self._instances.values():
            checked(self._bindings.cuGraphExecDestroy(instance))
        checked(self._bindings.cuGraphDestroy(self._graph))
        self._release(self._loaded)

    def _release(self, owned: dict[int, Any]) -> None:
        """Drop each context's objects while it is current, or PyCUDA may leak them."""
        for number, current in [(n, self._loaded[n].current) for n in owned]:
            with current:
                del owned[number]

    def _instantiate(self) -> Any:
        return checked(self._bindings.cuGraphInstantiate(self._graph, 0))

    def _patched(self, addresses: _Addresses) -> Any:
        """Return an instance for these addresses. While it is being patched it counts as blank."""
        instances, old = self._instances, self._blank
        if self._blank not in instances:
            if addresses in self._missed and len(instances) < self._most_instances:
                instances[self._blank] = self._instantiate()
            else:
                old = next(iter(instances))
                instances[self._blank] = instances[old]
                del instances[old]
        self._missed.append(addresses)
        new = dict(zip(self._users, addresses, strict=True))
        moved = (self._users[n] for n, before in zip(new, old, strict=True) if new[n] != before)
        for node in set[CapturedNode]().union(*moved):
            node.update(instances[self._blank], new)
        instances[addresses] = instances[self._blank]
        del instances[self._blank]
        return instances[addresses]

    def _capture(
        self,
        submission: Submission,
        exchange: CaptureExchange | None,
        made: Mapping[int, list[Any]],
    ) -> tuple[Any, list[CapturedNode]]:
        """Return the graph, which is yet to be patched, and its nodes.

        `made` gets each context's streams and events.
        """
        streams, last = dict[Queue, Any](), {step.queue: n for n, step in submission.items()}
        first = min(
            last, key=lambda queue: (queue.context, queue != submission[min(submission)].queue)
        )
        # The other contexts' streams branch off from the first, and must end in it.
        peers = {queue: n for queue, n in last.items() if queue.context != self._home}
        awaited = {n for step in submission.values() for n in step.waits if n in submission}
        events = {}
        for number, step in submission.items():
            with self._peer(step) or nullcontext():
                if step.queue not in streams:
                    streams[step.queue] = driver.new_stream()
                if number in awaited or peers.get(step.queue) == number:
                    events[number] = driver.new_event()
            made[step.queue.context].append((streams[step.queue], events.get(number)))
        nodes, previous = list[CapturedNode](), dict[Queue, Any]()
        with driver.capturing(streams[first]) as captured:
            if peers:
                (start := driver.new_event()).record(streams[first])
                for queue in peers:
                    streams[queue].wait_for_event(start)
            for number, step in submission.items():
                with self._peer(step) or nullcontext():
                    stream = streams[step.queue]
                    self._overlap(previous.pop(step.queue, None), step, stream)
                    for earlier in awaited.intersection(step.waits):
                        stream.wait_for_event(events[earlier])
                    if exchange and isinstance(step, Exchange):
                        exchange(step, stream)
                    nodes += self._captured(step, stream)
                    previous |= {step.queue: nodes[-1].handle} if self._starts_early(step) else {}
                    if number in events:
                        events[number].record(stream)
            for number in peers.values():
                streams[first].wait_for_event(events[number])
        return captured[0], nodes

    def _peer(self, step: Step) -> driver.Current | None:
        context = step.queue.context
        return None if context == self._home else self._loaded[context].current

    def _has_grid(self, step: Step) -> bool:
        functions = self._loaded[step.queue.context].functions
        return any(functions[x.function].spec.is_cooperative for x in launches_in([step]))

    def _starts_early(self, step: Step) -> bool:
        own = self._loaded[step.queue.context]
        return (
            own.overlaps
            and isinstance(step, Launch)
            and own.functions[step.function].spec.starts_early
        )

    def _overlap(self, previous: Any, step: Step, stream: Any) -> None:
        if previous is not None and self._starts_early(step):
            driver.depend_programmatically(stream, previous)

    def _captured(self, step: Step, stream: Any) -> list[CapturedNode]:
        if isinstance(step, Launch):
            return [self._kernel(step, step.function, step.arguments, stream)]
        if suits_copy_engines(step) and all(
            end.region in self._placeholders for end in (*step.writes, *step.reads)
        ):
            return [MemcpyNode(step, self._placeholders, stream, self._peer(step))]
        if isinstance(step, Transfer):
            rows = step.reads[1] if step.row_bytes else 0
            arguments = copy_arguments(step.writes[0], step.reads[0], rows, step.row_bytes)
            return [self._kernel(step, COPY, arguments, stream)]
        if not isinstance(step, Replay):
            return []
        return [x for part in range(len(step.parts)) for x in self._repeated(step, part, stream)]

    def _repeated(self, loop: Replay, part: int, stream: Any) -> list[CapturedNode]:
        """Capture a part of a loop as a conditional node."""
        handle, previous = new_handle(stream), None
        before, after = while_calls(loop, part, int(handle), self._loaded[loop.queue.context].stop)
        kernels = [self._kernel(loop, *call, stream) for call in before]
        with capturing_while(stream, handle) as body:
            for inner in loop.parts[part].steps:
                self._overlap(previous, inner, body)
                kernels += self._captured(inner, body)
                previous = kernels[-1].handle if self._starts_early(inner) else None
            return kernels + [self._kernel(loop, *call, body) for call in after]

    def _kernel(
        self, step: Step, name: str, arguments: Sequence[Span | int], stream: Any
    ) -> CapturedNode:
        function = self._loaded[step.queue.context].functions[name]
        return KernelNode(function, arguments, stream, self._peer(step))
