"""A batch of launches, captured once as a CUDA graph and replayed by every call."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphc.kernels.source import KernelCode
from graphc.runtime.context import Batch, Buffer
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.driver import checked
from graphc.runtime.cuda.functions import Function, TensorMapArgument
from graphc.schedule.plan import Kernel

_MOST_INSTANCES = 4
_CALLS_REMEMBERED = 8

_Addresses = tuple[int, ...]  # of the regions that a batch uses


class _Node:
    """One kernel of the graph, with room for its arguments."""

    def __init__(self, kernel: Kernel, handle: Any, slots: Mapping[int, int]) -> None:
        self._bindings, self._handle = driver.load().bindings, handle
        self.arguments = [(slots[span.region], span.offset) for span in kernel.arguments]
        self._maps = [TensorMapArgument(each) for each in kernel.code.tensor_maps]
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


class Replay:
    """Inputs and outputs move between calls, so a replay first patches the nodes that use them.

    Memory is pooled, and a loop of calls soon meets the same addresses again. Those get an instance
    of the graph to themselves, which needs no patching. The caller makes the context current.
    """

    def __init__(self, batch: Batch, functions: Mapping[KernelCode, Function]) -> None:
        self._bindings, self._functions = driver.load().bindings, functions
        self._graph, handles = self._capture(batch)
        self._regions = list({span.region for kernel in handles for span in kernel.arguments})
        slots = {region: slot for slot, region in enumerate(self._regions)}
        self._users: list[set[_Node]] = [set() for _ in slots]
        for kernel, handle in handles.items():
            node = _Node(kernel, handle, slots)
            for slot, _ in node.arguments:
                self._users[slot].add(node)
        self.is_grid_wide = any(kernel.code.is_grid_wide for kernel in handles)
        self._written = {span.region for kernel in handles for span in kernel.writes}
        self._blank = (0,) * len(slots)
        self._instances = {self._blank: self._instantiate()}  # the least recently used comes first
        self._missed: deque[_Addresses] = deque(maxlen=_CALLS_REMEMBERED)

    def launch(self, regions: Sequence[Buffer], stream: Any) -> None:
        buffers = [regions[region] for region in self._regions]
        if failures := [each.failures[0] for each in buffers if each.failures]:
            for region in self._written:
                regions[region].failures[:] = failures[:1]
            return
        addresses = tuple([each.address for each in buffers])
        if (instance := self._instances.pop(addresses, None)) is None:
            instance = self._patched(addresses)
        self._instances[addresses] = instance
        checked(self._bindings.cuGraphLaunch(instance, stream))

    def destroy(self) -> None:
        """The context must be idle."""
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
        for node in set[_Node]().union(*moved):
            node.update(instance, addresses)
        return instance

    def _capture(self, batch: Batch) -> tuple[Any, dict[Kernel, Any]]:
        """The graph, with null pointers for arguments, and each kernel's node."""
        streams = {lane: driver.new_stream() for lane in {step.lane for step in batch.values()}}
        awaited = {number for step in batch.values() for number in step.waits if number in batch}
        events = {number: driver.new_event() for number in awaited}
        handles = {}
        with driver.capturing(streams[batch[min(batch)].lane]) as captured:
            for number, step in batch.items():
                stream = streams[step.lane]
                for earlier in awaited.intersection(step.waits):
                    stream.wait_for_event(events[earlier])
                if isinstance(step, Kernel):
                    self._functions[step.code].launch_blank(stream)
                    handles[step] = driver.newest_node(stream)
                if number in events:
                    events[number].record(stream)
        return captured[0], handles
