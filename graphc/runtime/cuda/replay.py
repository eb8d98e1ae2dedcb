"""A plan's launches, captured once as a CUDA graph and replayed by every call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.kernels.source import KernelCode
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.driver import checked
from graphc.schedule.plan import Kernel, Plan


class _Node:
    """One kernel of the graph, with its own copy of its arguments."""

    def __init__(self, kernel: Kernel, handle: Any, addresses: Sequence[int]) -> None:
        self.handle = handle
        self.arguments = np.array(_pointers(kernel, addresses), np.uint64)
        self._table = self.arguments.ctypes.data + 8 * np.arange(
            len(self.arguments), dtype=np.uint64
        )
        self.parameters = checked(driver.load().bindings.cuGraphKernelNodeGetParams(handle))
        self.parameters.kernelParams = self._table.ctypes.data
        self.parameters.extra = 0


class Replay:
    """Inputs and outputs move between calls, so a replay first patches the nodes that use them.

    The caller makes the context current.
    """

    def __init__(self, plan: Plan, cubins: Sequence[tuple[Sequence[KernelCode], bytes]]) -> None:
        self._plan = plan
        self._pycuda, self._bindings = driver.load().pycuda, driver.load().bindings
        self._functions: dict[KernelCode, Any] = {}
        for codes, cubin in cubins:
            module = self._pycuda.module_from_buffer(cubin)
            for code in codes:
                self._functions[code] = module.get_function(code.name).prepare(
                    "P" * code.argument_count
                )
        self._graph: Any = None
        self._instance: Any = None
        self._addresses: Sequence[int] = ()
        self._users: dict[int, list[tuple[_Node, int, int]]] = defaultdict(list)

    def launch(self, addresses: Sequence[int], stream: Any) -> None:
        bindings = self._bindings
        if self._instance is None:
            self._capture(addresses)
        elif addresses != self._addresses:
            moved: set[_Node] = set()
            for region, (new, old) in enumerate(zip(addresses, self._addresses, strict=True)):
                if new != old:
                    for node, slot, offset in self._users[region]:
                        node.arguments[slot] = new + offset
                        moved.add(node)
            for node in moved:
                checked(
                    bindings.cuGraphExecKernelNodeSetParams(
                        self._instance, node.handle, node.parameters
                    )
                )
        self._addresses = addresses
        checked(bindings.cuGraphLaunch(self._instance, stream))

    def destroy(self) -> None:
        """The stream must be idle."""
        if self._instance is not None:
            checked(self._bindings.cuGraphExecDestroy(self._instance))
            checked(self._bindings.cuGraphDestroy(self._graph))
        self._instance = None
        self._functions.clear()

    def _capture(self, addresses: Sequence[int]) -> None:
        bindings, stream = self._bindings, self._pycuda.Stream(1)
        mode = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        handles = []
        checked(bindings.cuStreamBeginCapture(stream.handle, mode))
        try:
            for kernel in self._plan.kernels:
                code = kernel.code
                self._functions[code].prepared_async_call(
                    (code.blocks, 1),
                    (code.threads, 1, 1),
                    stream,
                    *_pointers(kernel, addresses),
                    shared_size=code.shared_bytes,
                )
                checked(capture := bindings.cuStreamGetCaptureInfo(stream.handle))
                handles.append(bindings.CUgraphNode(int(capture[4][0])))  # the newest node
        finally:
            ended = bindings.cuStreamEndCapture(stream.handle)
        self._graph = checked(ended)
        for kernel, handle in zip(self._plan.kernels, handles, strict=True):
            node = _Node(kernel, handle, addresses)
            for slot, (region, offset) in enumerate(kernel.arguments):
                self._users[region].append((node, slot, offset))
        self._instance = checked(bindings.cuGraphInstantiate(self._graph, 0))


def _pointers(kernel: Kernel, addresses: Sequence[int]) -> list[int]:
    return [addresses[region] + offset for region, offset in kernel.arguments]
