"""A submission of launches, captured once as a CUDA graph and replayed by every call."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphc.artifact import GlobalFunction, Launch, Queue
from graphc.runtime.context import Buffer, Submission
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.driver import checked
from graphc.runtime.cuda.functions import LoadedFunction, TensorMapArgument

_MOST_INSTANCES = 4
_CALLS_REMEMBERED = 8

_Addresses = tuple[int, ...]  # of the regions that a submission uses


class _KernelNode:
    """One kernel of the graph, with room for its arguments."""

    def __init__(
        self, launch: Launch, function: GlobalFunction, handle: Any, slots: Mapping[int, int]
    ) -> None:
        self._bindings, self._handle = driver.load().bindings, handle
        self.arguments = [(slots[span.region], span.offset) for span in launch.arguments]
        self._maps = [TensorMapArgument(each) for each in function.tensor_maps]
        count = len(self.arguments)
        self._pointers = np.zeros(count, np.uint64)
        self._table = np.zeros(count + len(self._maps), np.uint64)
        self._table[:count] = self._pointers.ctypes.data + 8 * np.arange(count)
        self._parameters = checked(self._bindings.cuGraphKernelNodeGetParams(handle))
        self._parameters.kernelParams = self._table.ctypes.data
        self._parameters.extra = 0

    def update(self, instance: Any, addresses: _Addresses) -> None:
        self._pointers[:] = pointers = [addresses[slot] + offset for slot, offset in self.arguments]
        for position, each in enumerate(self._maps, len(pointers)):
            self._table[position] = each.encoded(pointers[each.read])
        checked(
            self._bindings.cuGraphExecKernelNodeSetParams(instance, self._handle, self._parameters)
        )


class CudaGraph:
    """A CUDA graph. Before a launch it patches the nodes whose inputs or outputs have moved.

    Memory is pooled, and a loop of calls soon meets the same addresses again. Those get an instance
    of the graph to themselves, which needs no patching. The caller makes the context current.
    """

    def __init__(
        self, submission: Submission, functions: Mapping[str, LoadedFunction], overlaps: bool
    ) -> None:
        """With `overlaps`, a kernel starts while the one before it on its stream still runs."""
        self._bindings, self._functions = driver.load().bindings, functions
        self._graph, handles = self._capture(submission, overlaps)
        self._regions = list({span.region for launch in handles for span in launch.arguments})
        slots = {region: slot for slot, region in enumerate(self._regions)}
        self._users: list[set[_KernelNode]] = [set() for _ in slots]
        for launch, handle in handles.items():
            node = _KernelNode(launch, functions[launch.function].spec, handle, slots)
            for slot, _ in node.arguments:
                self._users[slot].add(node)
        self.is_cooperative = any(functions[x.function].spec.is_cooperative for x in handles)
        self._written = {span.region for launch in handles for span in launch.writes}
        self._blank = (0,) * len(slots)
        self._instances = {self._blank: self._instantiate()}  # the least recently used comes first
        self._missed: deque[_Addresses] = deque(maxlen=_CALLS_REMEMBERED)

    def launch(self, regions: Sequence[Buffer], stream: Any) -> None:
        found = []
        for number in self._regions:
            if (buffer := regions[number]).failures:
                for region in self._written:
                    regions[region].failures[:] = buffer.failures[:1]
                return
            found.append(buffer.address)
        addresses = tuple(found)
        if (instance := self._instances.pop(addresses, None)) is None:
            instance = self._patched(addresses)
        self._instances[addresses] = instance
        checked(self._bindings.cuGraphLaunch(instance, stream))

    def destroy(self) -> None:
        """Free the graph and its instances. The context must be idle."""
        for instance in self._instances.values():
            checked(self._bindings.cuGraphExecDestroy(instance))
        checked(self._bindings.cuGraphDestroy(self._graph))
        self._functions = {}

    def _instantiate(self) -> Any:
        return checked(self._bindings.cuGraphInstantiate(self._graph, 0))

    def _patched(self, addresses: _Addresses) -> Any:
        if not self._instances or (
            addresses in self._missed and len(self._instances) < _MOST_INSTANCES
        ):
            old, instance = self._blank, self._instantiate()
        else:
            instance = self._instances.pop(old := next(iter(self._instances)))
        self._missed.append(addresses)
        moved = (users for users, a, b in zip(self._users, old, addresses, strict=True) if a != b)
        for node in set[_KernelNode]().union(*moved):
            node.update(instance, addresses)
        return instance

    def _capture(self, submission: Submission, overlaps: bool) -> tuple[Any, dict[Launch, Any]]:
        """Return the graph, with null pointers for arguments, and each launch's node."""
        streams = {
            queue: driver.new_stream() for queue in {step.queue for step in submission.values()}
        }
        awaited = {
            number for step in submission.values() for number in step.waits if number in submission
        }
        events = {number: driver.new_event() for number in awaited}
        handles, previous = {}, dict[Queue, Any]()
        with driver.capturing(streams[submission[min(submission)].queue]) as captured:
            for number, step in submission.items():
                stream = streams[step.queue]
                function = self._functions[step.function] if isinstance(step, Launch) else None
                may_overlap = overlaps and function is not None and function.spec.starts_early
                if (node := previous.pop(step.queue, None)) is not None and may_overlap:
                    driver.depend_programmatically(stream, node)
                for earlier in awaited.intersection(step.waits):
                    stream.wait_for_event(events[earlier])
                if function is not None and isinstance(step, Launch):
                    function.launch_blank(stream)
                    handles[step] = driver.newest_node(stream)
                    previous |= {step.queue: handles[step]} if may_overlap else {}
                if number in events:
                    events[number].record(stream)
        return captured[0], handles
