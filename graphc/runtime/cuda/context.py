"""A context on a GPU: a stream, and the memory that it uses."""

from __future__ import annotations

import atexit
import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.card import OLDEST_CAPABILITY, Card
from graphc.errors import Error, byte_count
from graphc.runtime.context import Buffer, Context, Event, Executable
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.compiler import compile_modules
from graphc.runtime.cuda.memory import CHUNK_BYTES, DevicePool, Lease, Staging
from graphc.runtime.cuda.replay import Replay
from graphc.schedule.plan import Plan

_NON_BLOCKING = 1  # a stream that does not wait for other libraries' default stream


class CudaEvent(Event):
    __slots__ = ("_current", "_lease")

    def __init__(self, current: driver.Current, lease: Lease) -> None:
        self._current, self._lease = current, lease

    def is_done(self) -> bool:
        with self._current:
            return bool(self._lease.item.query())

    def wait(self) -> None:
        with self._current:
            self._lease.item.synchronize()


class CudaContext(Context):
    def __init__(self, name: str, ordinal: int) -> None:
        self.name = name
        try:
            if missing := driver.missing_requirements():
                raise Error("; ".join(missing))
            self._pycuda, bindings = driver.load().pycuda, driver.load().bindings
            device = self._open_device(ordinal)
        except Error as error:
            raise Error(f"{name} cannot be used: {error}") from None
        self.model: str = device.name()
        self._current = driver.Current(name, device)
        self._lock = threading.RLock()
        self._download_lock = threading.Lock()
        self._pool = DevicePool(self._current)
        self._spare_events: list[Any] = []
        self._spare_signals: list[np.ndarray] = []
        self._retired: list[Replay] = []
        with self._current:
            # Downloads have a stream of their own, so that they do not queue behind later work.
            self._stream, self._download_stream = (self._pycuda.Stream(_NON_BLOCKING) for _ in "12")
        self._stream_handle = bindings.CUstream(self._stream.handle)
        self._uploads, self._downloads = Staging(self._stream), Staging(self._download_stream)
        atexit.register(self._outlive_the_interpreter)

    def _open_device(self, ordinal: int) -> Any:
        if ordinal >= (count := self._pycuda.Device.count()):
            raise Error(f"this machine has {count} GPU{'s' * (count != 1)}")
        device = self._pycuda.Device(ordinal)
        major, minor = device.compute_capability()
        multiprocessors = device.get_attribute(self._pycuda.device_attribute.MULTIPROCESSOR_COUNT)
        self.card = Card(10 * major + minor, multiprocessors)
        if self.card.capability < OLDEST_CAPABILITY:
            raise Error(f"the {device.name()} is {self.card.arch}, and graphc needs sm_75 or later")
        return device

    def allocate(self, nbytes: int) -> Buffer:
        lease = self._pool.take(nbytes)
        if lease is None:
            self.close()
            lease = self._pool.take(nbytes)
        if lease is None:
            free = byte_count(self.free_bytes())
            raise Error(f"{self} has no room for {byte_count(nbytes)}: {free} is free")
        return Buffer(self, lease.item[0], nbytes, lease)

    def allocate_signal(self) -> Buffer:
        with self._lock, self._current:
            if self._spare_signals:
                self._stream.synchronize()  # its last owner's kernels may still write to it
                host = self._spare_signals.pop()
            else:
                mapped = self._pycuda.host_alloc_flags.DEVICEMAP
                host = self._pycuda.pagelocked_empty(4, np.uint8, mem_flags=mapped)
            host.fill(0)
            address = int(host.base.get_device_pointer())  # type: ignore[union-attr]
        return Buffer(self, address, 4, Lease(host, self._spare_signals), host)

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.allocate(array.nbytes)
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with self._lock, self._current:
            for start in range(0, data.size, CHUNK_BYTES):
                chunk = data[start : start + CHUNK_BYTES]
                with self._uploads.borrow(chunk.size) as pinned:
                    pinned[:] = chunk
                    self._pycuda.memcpy_htod_async(buffer.address + start, pinned, self._stream)
        return buffer

    def download(self, buffer: Buffer, after: Event) -> np.ndarray:
        after.wait()
        data = np.empty(buffer.nbytes, np.uint8)
        with self._download_lock, self._current:
            for start in range(0, data.size, CHUNK_BYTES):
                chunk = data[start : start + CHUNK_BYTES]
                with self._downloads.borrow(chunk.size) as pinned:
                    self._pycuda.memcpy_dtoh_async(
                        pinned, buffer.address + start, self._download_stream
                    )
                    self._download_stream.synchronize()
                    chunk[:] = pinned
        return data

    def duplicate(self, buffer: Buffer) -> Buffer:
        copy = self.allocate(buffer.nbytes)
        with self._current:
            self._pycuda.memcpy_dtod_async(
                copy.address, buffer.address, buffer.nbytes, self._stream
            )
        return copy

    def record(self) -> Event:
        with self._current:
            return self._record()

    def load(self, plan: Plan) -> Executable:
        cubins = compile_modules(plan.codes, self.card.arch)
        with self._lock, self._current:
            self._destroy_retired()
            return _CudaExecutable(self, Lease(Replay(plan, cubins), self._retired))

    def replay(self, replay: Replay, regions: Sequence[Buffer]) -> Event:
        with self._current:
            replay.launch([region.address for region in regions], self._stream_handle)
            return self._record()

    @property
    def pooled_bytes(self) -> int:
        return self._pool.nbytes

    def free_bytes(self) -> int:
        with self._current:
            return int(self._pycuda.mem_get_info()[0])

    def close(self) -> None:
        with self._lock, self._download_lock, self._current:
            self._stream.synchronize()
            self._destroy_retired()
            self._pool.release_free_blocks()
            self._uploads.clear()
            self._downloads.clear()
            self._spare_events.clear()
            self._spare_signals.clear()

    def _record(self) -> Event:
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = self._pycuda.Event(self._pycuda.event_flags.DISABLE_TIMING)
        event.record(self._stream)
        return CudaEvent(self._current, Lease(event, self._spare_events))

    def _destroy_retired(self) -> None:
        if self._retired:
            self._stream.synchronize()
        while self._retired:
            self._retired.pop().destroy()

    def _outlive_the_interpreter(self) -> None:
        """Every PyCUDA object ends on one of our free lists, and is left for the driver to reclaim.

        PyCUDA would warn of each one that was made on another thread.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


class _CudaExecutable(Executable):
    def __init__(self, context: CudaContext, replay: Lease) -> None:
        self._context, self._replay = context, replay

    def run(self, regions: Sequence[Buffer]) -> Event:
        return self._context.replay(self._replay.item, regions)
