"""Noting when a GPU's stream gets to a point."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphc.artifact import MAIN_STREAM, STREAM_COUNT
from graphc.codegen import templates
from graphc.runtime.clocks import Clock, Stamp
from graphc.runtime.cuda import driver, machine, nvcc
from graphc.runtime.cuda.context import CudaContext
from graphc.runtime.cuda.driver import checked
from graphc.runtime.host import bytes_of


class CudaClock(Clock):
    """A clock of CUDA events, which count from the hold's end so that contexts' times line up."""

    def __init__(self, context: CudaContext) -> None:
        self._context, self._bindings = context, driver.load().bindings
        self._is_released = context.allocate_visible()
        self._released_at = 0.0
        self._events: list[Any] = []
        self._used = 0
        arch, source = context.gpu.card.arch, (templates.DIRECTORY / "hold.cu").read_text()
        cubin = nvcc.choose(arch, machine.driver_release()).cubin(source, arch)
        with context.current:
            self._module = checked(self._bindings.cuModuleLoadData(cubin))
            self._hold = checked(self._bindings.cuModuleGetFunction(self._module, b"hold"))

    @contextmanager
    def holding(self) -> Iterator[None]:
        context, flag = self._context, bytes_of(self._is_released)
        flag[0] = self._used = 0
        try:
            context.enqueue(self._launch_hold, MAIN_STREAM)
            self.stamp(MAIN_STREAM)
            held = context.record()
            for stream in range(MAIN_STREAM + 1, STREAM_COUNT):
                context.wait_for(held, stream)
            yield
        finally:
            flag[0], self._released_at = 1, time.perf_counter()

    def stamp(self, stream: int) -> Stamp:
        context, bindings = self._context, self._bindings
        if self._used == len(self._events):
            with context.current:
                self._events.append(checked(bindings.cuEventCreate(0)))
        origin, event = self._events[0], self._events[self._used]
        self._used += 1
        context.enqueue(lambda handle: checked(bindings.cuEventRecord(event, handle)), stream)

        def read() -> float:
            with context.current:
                return self._released_at + checked(bindings.cuEventElapsedTime(origin, event)) / 1e3

        return read

    def close(self) -> None:
        self._context.sync()
        with self._context.current:
            while self._events:
                checked(self._bindings.cuEventDestroy(self._events.pop()))
            checked(self._bindings.cuModuleUnload(self._module))

    def _launch_hold(self, stream: int) -> None:
        pointer = np.array([self._is_released.address], np.uint64)
        table = np.array([pointer.ctypes.data], np.uint64)
        one_thread = 1, 1, 1, 1, 1, 1, 0
        checked(
            self._bindings.cuLaunchKernel(self._hold, *one_thread, stream, table.ctypes.data, 0)
        )
