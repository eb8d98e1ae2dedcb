"""A batch of launches, captured once as a CUDA graph and replayed by every call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphc.kernels.source import KernelCode
from graphc.runtime.context import Batch, Buffer
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.driver import checked
from graphc.runtime.cuda.functions import Function, TensorMapArgument
from graphc.schedule.plan import Kernel


class _Node:
    """One kernel of the graph, with its own copy of its arguments."""

    def __init__(self, code: KernelCode, handle: Any) -> None:
        self._bindings, self._handle = driver.load().bindings, handle
        self.pointers = np.zeros(code.argument_count, np.uint64)
        self._maps = [TensorMapArgument(each) for each in code.tensor_maps]
        self._table = np.zeros(len(self.pointers) + len(self._maps), np.uint64)
        self._table[: len(self.pointers)] = self.pointers.ctypes.data + 8 * np.arange(
            len(self.pointers)
        )
        self._parameters = checked(self._bindings.cuGraphKernelNodeGetParams(handle))
        self._parameters.kernelParams = self._table.ctypes.data
        self._parameters.extra = 0

    def update(self, instance: Any) -> None:
        for slot, each in enumerate(self._maps, len(self.pointers)):
            self._table[slot] = each.encoded(int(self.pointers[each.read]))
        checked(
            self._bindings.cuGraphExecKernelNodeSetParams(instance, self._handle, self._parameters)
        )


class Replay:
    """Inputs and outputs move between calls, so a replay first patches the nodes that use them.

    The caller makes the context current.
    """

    def __init__(self, batch: Batch, functions: Mapping[KernelCode, Function]) -> None:
        self._bindings, self._functions = driver.load().bindings, functions
        self._users: dict[int, list[tuple[_Node, int, int]]] = defaultdict(list)
        self._graph, handles = self._capture(batch)
        for kernel, handle in handles.items():
            node = _Node(kernel.code, handle)
            for slot, span in enumerate(kernel.arguments):
                self._users[span.region].append((node, slot, span.offset))
        self.is_grid_wide = any(kernel.code.is_grid_wide for kernel in handles)
        self._written = {span.region for kernel in handles for span in kernel.writes}
        self._addresses = dict.fromkeys(self._users, 0)
        self._instance = checked(self._bindings.cuGraphInstantiate(self._graph, 0))

    def launch(self, regions: Sequence[Buffer], stream: Any) -> None:
        bindings, addresses = self._bindings, self._addresses
        moved: set[_Node] = set()
        failures = []
        for region, old in addresses.items():
            buffer = regions[region]
            failures += buffer.failures
            if buffer.address != old:
                addresses[region] = buffer.address
                for node, slot, offset in self._users[region]:
                    node.pointers[slot] = buffer.address + offset
                    moved.add(node)
        for node in moved:
            node.update(self._instance)
        if not failures:
            checked(bindings.cuGraphLaunch(self._instance, stream))
            return
        for region in self._written:
            regions[region].failures[:] = failures[:1]

    def destroy(self) -> None:
        """The context must be idle."""
        checked(self._bindings.cuGraphExecDestroy(self._instance))
        checked(self._bindings.cuGraphDestroy(self._graph))
        self._functions = {}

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
