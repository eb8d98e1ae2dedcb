"""The nodes of a CUDA graph that name memory, which each call patches to its own addresses."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from graphc.artifact import Span, Transfer
from graphc.runtime.context import Buffer
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.driver import checked
from graphc.runtime.cuda.functions import LoadedFunction, TensorMapArgument

PLACEHOLDER_BYTES = 512 << 10


class CapturedNode(ABC):
    """The newest node of a stream. `peer` is its context, unless that launches the graph."""

    def __init__(
        self, arguments: Sequence[Span | int], stream: Any, peer: driver.Current | None
    ) -> None:
        self.handle = driver.newest_node(stream)
        self.regions = {x.region for x in arguments if isinstance(x, Span)}
        self._arguments = [
            (x.region, x.offset) if isinstance(x, Span) else (None, x % 2**64) for x in arguments
        ]
        self._bindings, self._current = driver.load().bindings, peer or nullcontext()

    def update(self, instance: Any, addresses: Mapping[int, int]) -> None:
        """Point the node of one instance at these regions."""
        values = [x if region is None else addresses[region] + x for region, x in self._arguments]
        with self._current:
            self._set(instance, values)

    @abstractmethod
    def _set(self, instance: Any, values: Sequence[int]) -> None: ...


class KernelNode(CapturedNode):
    """A kernel, which is captured with zeros in place of its arguments."""

    def __init__(
        self,
        function: LoadedFunction,
        arguments: Sequence[Span | int],
        stream: Any,
        peer: driver.Current | None,
    ) -> None:
        function.launch_blank(stream)
        super().__init__(arguments, stream, peer)
        self._maps = [TensorMapArgument(each) for each in function.spec.tensor_maps]
        count = len(arguments)
        self._values = np.zeros(count, np.uint64)
        self._table = np.zeros(count + len(self._maps), np.uint64)
        self._table[:count] = self._values.ctypes.data + 8 * np.arange(count)

    @functools.cached_property
    def _parameters(self) -> Any:
        parameters = checked(self._bindings.cuGraphKernelNodeGetParams(self.handle))
        parameters.kernelParams, parameters.extra = self._table.ctypes.data, 0
        return parameters

    def _set(self, instance: Any, values: Sequence[int]) -> None:
        self._values[:] = values
        for position, each in enumerate(self._maps, len(values)):
            self._table[position] = each.encoded(values[each.read])
        update = self._bindings.cuGraphExecKernelNodeSetParams
        checked(update(instance, self.handle, self._parameters))


class MemcpyNode(CapturedNode):
    """A transfer by the copy engines, which is captured as a copy between two placeholders.

    The driver refuses null pointers here, and moves each end only within its context's memory.
    """

    def __init__(
        self,
        transfer: Transfer,
        placeholders: Mapping[int, Buffer],
        stream: Any,
        peer: driver.Current | None,
    ) -> None:
        to, source, half = transfer.writes[0], transfer.reads[0], PLACEHOLDER_BYTES // 2
        ends = placeholders[to.region].address, placeholders[source.region].address + half
        checked(driver.load().bindings.cuMemcpyDtoDAsync(*ends, half, stream.handle))
        super().__init__([to, source], stream, peer)
        self._nbytes = source.nbytes

    def _set(self, instance: Any, values: Sequence[int]) -> None:
        bindings = self._bindings
        copy = checked(bindings.cuGraphMemcpyNodeGetParams(self.handle))
        copy.dstDevice, copy.srcDevice, copy.WidthInBytes = *values, self._nbytes
        context = checked(bindings.cuCtxGetCurrent())
        checked(bindings.cuGraphExecMemcpyNodeSetParams(instance, self.handle, copy, context))
