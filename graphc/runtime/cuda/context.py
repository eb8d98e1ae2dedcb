"""A context on a GPU: its streams, and the memory that they use."""

from __future__ import annotations

import atexit
import ctypes
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from graphc.artifact import (
    MAIN_STREAM,
    STREAM_COUNT,
    GlobalFunction,
    Replay,
    Schedule,
    Step,
    Transfer,
    Use,
    has_endless_loop,
)
from graphc.errors import Error, byte_count
from graphc.runtime.context import Buffer, Context, Event, Launcher, NoRoom, Submission, attempt
from graphc.runtime.cuda import driver, machine
from graphc.runtime.cuda.compiler import compile_ahead, compile_modules
from graphc.runtime.cuda.conditional import (
    FIRST_RELEASE,
    check_driver,
    control_functions,
    copy_function,
)
from graphc.runtime.cuda.events import CudaEvent
from graphc.runtime.cuda.functions import load_functions
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.graph import CaptureExchange, CudaGraph, LoadedKernels, suits_copy_engines
from graphc.runtime.cuda.grids import GATE, Share
from graphc.runtime.cuda.memory import CHUNK_BYTES, DevicePool, Lease, Staging
from graphc.runtime.cuda.nodes import PLACEHOLDER_BYTES
from graphc.runtime.host import bytes_of
from graphc.runtime.interrupts import entry_point
from graphc.runtime.stopping import stop_word
from graphc.runtime.worker import Worker

_GRAPH_EDGES = machine.Release(12, 3)  # from which a CUDA graph can hold a dependent launch
_ROOM_FOR_KERNELS = 256 << 20  # which the driver takes itself, and cannot get from our pools
_PACKING = 256  # bytes between the starts of arrays that are uploaded together


class _GraphLauncher:
    """The launcher of a CUDA graph, which lives as long as this does."""

    def __init__(
        self, lease: Lease, launch: Callable[[Lease, int, Sequence[Buffer]], None]
    ) -> None:
        self._lease, self._launch = lease, launch
        self.graph: CudaGraph = lease.item
        self.takes_turns = bool(self.graph.grid_shares)

    def __call__(self, stream: int, regions: Sequence[Buffer]) -> None:
        self._launch(self._lease, stream, regions)


def _placeholders(schedule: Schedule, contexts: Sequence[Context]) -> dict[int, Buffer]:
    """Return memory to stand for each region of a large transfer while it is captured.

    Inputs get none: another library's memory may be of a kind to which a memcpy node cannot move.
    """
    allocate = functools.cache(lambda number: contexts[number].allocate(PLACEHOLDER_BYTES))
    large = filter(suits_copy_engines, schedule.steps)
    ends = {x.region: schedule.regions[x.region] for t in large for x in (*t.writes, *t.reads)}
    return {n: allocate(region.context) for n, region in ends.items() if region.use != Use.INPUT}


class CudaContext(Context):
    """A GPU or a share of one. Work goes straight to the driver, unless it awaits the host.

    Then it goes through a worker, as does all that follows until the worker has caught up.
    """

    def __init__(self, name: str, gpu: Gpu, share: int, shares: int) -> None:
        green, units = (
            (None, gpu.card.multiprocessors) if shares == 1 else gpu.shares(shares)[share]
        )
        self.name, self.gpu, self.model = name, gpu, gpu.model
        self._share = Share(gpu.ordinal, share, shares)
        self._gate = GATE  # whose events must outlive the interpreter, as the context's own do
        self.card = replace(gpu.card, multiprocessors=units)
        self.memory = gpu.uuid
        self.memory_limit = gpu.total_bytes // shares
        self._pycuda, self._bindings = driver.load().pycuda, driver.load().bindings
        self._current = driver.Current(name, gpu.primary, green)
        self._lock, self._download_lock = threading.RLock(), threading.Lock()
        self._worker = Worker(name)
        self._pool = DevicePool(self, self._current)
        self._spare_events: list[Any] = []
        self._spare_visible: dict[int, list[np.ndarray]] = defaultdict(list)  # by size
        self._retired: list[CudaGraph] = []
        self._held: deque[tuple[Event, Buffer]] = deque()
        with self._current:
            self._streams = [driver.new_stream() for _ in range(STREAM_COUNT)]
            # Downloads have a stream of their own, so that they do not queue behind later work.
            self._downloads = Staging(driver.new_stream())
        self._handles = [self._bindings.CUstream(stream.handle) for stream in self._streams]
        self._uploads = [Staging(stream) for stream in self._streams]
        gpu.contexts.append(self)
        atexit.register(self._outlive_the_interpreter)

    def allocate(self, nbytes: int) -> Buffer:
        if self._held:
            self._release_held()
        if (buffer := self._pool.take(nbytes)) is None:
            self._trim_the_card()
            buffer = self._pool.take(nbytes)
        if buffer is None:
            free, own = byte_count(self.free_bytes()), byte_count(self.pooled_bytes)
            raise NoRoom(self, nbytes, f": {free} is free, and its arrays and programs hold {own}")
        return buffer

    def allocate_visible(self, nbytes: int = 4, byte: int = 0) -> Buffer:
        with self._lock, self._current:
            if spare := self._spare_visible[nbytes]:
                host = spare.pop()
                self.sync()  # its last owner's kernels may still write to it
            else:
                flags = self._pycuda.host_alloc_flags.DEVICEMAP
                host = self._pycuda.pagelocked_empty(max(nbytes, 1), np.uint8, mem_flags=flags)
            host.fill(byte)
            address = int(host.base.get_device_pointer())  # type: ignore[union-attr]
        return Buffer(self, address, nbytes, Lease(host, spare), host)

    def upload(self, array: np.ndarray) -> Buffer:
        self.write(buffer := self.allocate(array.nbytes), array)
        return buffer

    def upload_all(self, arrays: Sequence[np.ndarray]) -> list[Buffer]:
        """Small arrays travel together, since each copy takes the driver several microseconds."""
        starts, end = [], 0
        for array in arrays:
            starts.append(end)
            end += -(-array.nbytes // _PACKING) * _PACKING
        with self._lock:
            if not 0 < end <= CHUNK_BYTES or self._worker.is_busy:
                return super().upload_all(arrays)
            whole = self.allocate(end)
            with self._current:
                self._uploads[MAIN_STREAM].upload_packed(whole.address, end, arrays, starts)
        pairs = zip(starts, arrays, strict=True)
        return [Buffer(self, whole.address + start, x.nbytes, whole) for start, x in pairs]

    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        if array.size > 1 and not any(array.strides) and not any(array.flat[0].tobytes()):
            zeros = buffer.address, 0, array.nbytes, self._streams[MAIN_STREAM]
            self._issue(lambda: self._pycuda.memset_d8_async(*zeros))  # as an optimizer's state is
            return
        with self._lock:
            own = np.array(array, order="C", copy=self._worker.is_busy or None)
            data = own.reshape(-1).view(np.uint8)
            self._issue(lambda: self._uploads[MAIN_STREAM].upload(buffer.address, data))

    def copy_rows(self, destination: Buffer, source: Buffer, rows: int, skip: int = 0) -> None:
        def work() -> None:
            copy = self._pycuda.Memcpy2D()
            copy.set_dst_device(destination.address)
            copy.set_src_device(source.address + skip)
            copy.dst_pitch, copy.src_pitch = destination.nbytes // rows, source.nbytes // rows
            copy.width_in_bytes, copy.height = min(copy.dst_pitch, copy.src_pitch - skip), rows
            copy(self._streams[MAIN_STREAM])

        self._issue(lambda: attempt(work, [source], [destination]))

    def download(self, buffer: Buffer) -> np.ndarray:
        with self._download_lock, self._current:
            return self._downloads.download(buffer.address, buffer.nbytes)

    def copy(self, destination: Buffer, source: Buffer, stream: int = MAIN_STREAM) -> None:
        def work() -> None:
            other, pycuda = source.context, self._pycuda
            arguments = destination.address, source.address, source.nbytes
            if not isinstance(other, CudaContext):
                self._uploads[stream].upload(destination.address, bytes_of(source))
            elif other.gpu is self.gpu:
                pycuda.memcpy_dtod_async(*arguments, self._streams[stream])
            else:
                self.gpu.copy_from(other.gpu, *arguments, self._streams[stream].handle)

        self._issue(lambda: attempt(work, [source], [destination]))

    def record(self, stream: int = MAIN_STREAM) -> Event:
        event = CudaEvent(self._current, self._spare_events)
        event.issued = self._issue(lambda: event.native.record(self._streams[stream]))
        return event

    def run(self, launcher: Launcher, stream: int, regions: Sequence[Buffer]) -> Event:
        with self._lock:
            if type(launcher) is not _GraphLauncher or launcher.takes_turns or self._worker.is_busy:
                return super().run(launcher, stream, regions)
            event = CudaEvent(self._current, self._spare_events)
            instance = launcher.graph.instance_for(regions)
            self._current.launch(
                instance, self._handles[stream], event.native, self._streams[stream]
            )
        return event

    def compile_ahead(self, function: GlobalFunction) -> None:
        compile_ahead(function, self.card.arch)

    def compile_all(self, functions: Sequence[GlobalFunction]) -> None:
        compile_modules(functions, self.card.arch)

    def wait_for(self, event: Event, stream: int = MAIN_STREAM) -> None:
        if isinstance(event, CudaEvent):
            own = self._streams[stream]
            self._issue(lambda: own.wait_for_event(event.native), after=event.issued)
        else:
            self._issue(lambda: None, after=event)

    def load(self, submissions: Sequence[Submission], schedule: Schedule) -> list[Launcher]:
        steps = [step for submission in submissions for step in submission.values()]
        own = self._load_kernels(steps, schedule.functions_of(steps))
        return [self._launcher(x, {x[min(x)].queue.context: own}) for x in submissions]

    def load_ragged(self, transfer: Transfer, source: Context) -> Launcher | None:
        if not (isinstance(source, CudaContext) and self.gpu.link_to(source.gpu)):
            return None
        own = self._load_kernels([transfer], [])
        return self._launcher({0: transfer}, {transfer.queue.context: own})

    def load_jointly(self, schedule: Schedule, contexts: Sequence[Context]) -> Launcher | None:
        """Capture one CUDA graph, whose nodes keep their contexts."""
        steps, cards = schedule.steps, [x for x in contexts if isinstance(x, CudaContext)]
        if len(cards) < len(contexts) or not all(x.can_control_loops(schedule) for x in cards):
            return None
        if not all(a.gpu.link_to(b.gpu) for a in cards for b in cards):
            return None
        loaded = {}
        for number in {step.queue.context for step in steps}:
            own = [step for step in steps if step.queue.context == number]
            loaded[number] = cards[number]._load_kernels(own, schedule.functions_of(own))
        placeholders = _placeholders(schedule, cards)
        try:
            return self._launcher(dict(enumerate(steps)), loaded, None, placeholders)
        except Error:
            if all(card.gpu is self.gpu for card in cards):
                raise
        # No driver promises every kind of node on several cards in one graph.
        for number in list(loaded):
            with cards[number].current:
                del loaded[number]
        return None

    def load_with_exchanges(self, schedule: Schedule) -> Callable[[CaptureExchange], Launcher]:
        """Load a rank's kernels. Returns what captures them and its exchanges as one CUDA graph."""
        own = self._load_kernels(schedule.steps, schedule.functions_of(schedule.steps))
        return functools.partial(self._launcher, dict(enumerate(schedule.steps)), {0: own})

    def can_control_loops(self, schedule: Schedule) -> bool:
        """Whether all the schedule's replayed loops can be conditional nodes of a CUDA graph."""
        loops = [step for step in schedule.steps if isinstance(step, Replay)]
        if loops and machine.driver_release() < FIRST_RELEASE:
            return False
        has_grid = any(function.is_cooperative for function in schedule.functions_of(loops))
        return not (has_grid and self.gpu.is_under_mps)

    def _load_kernels(
        self, steps: Sequence[Step], functions: list[GlobalFunction]
    ) -> LoadedKernels:
        """Load the steps' own `functions`, and the kernels that their loops and transfers need."""
        if any(isinstance(step, Replay) for step in steps):
            check_driver()
            functions = [*functions, *control_functions()]
        elif any(isinstance(step, Transfer) for step in steps):
            functions = [*functions, copy_function()]
        modules = compile_modules(functions, self.card.arch)
        if self.free_bytes() < _ROOM_FOR_KERNELS:
            self._trim_the_card()
        overlaps = self.card.has_dependent_launch and machine.driver_release() >= _GRAPH_EDGES
        stop = stop_word(self).address if has_endless_loop(steps) else 0
        with self._lock, self._current:
            return LoadedKernels(
                self._current, load_functions(modules), overlaps, self._share, stop
            )

    def _launcher(
        self,
        steps: Submission,
        loaded: Mapping[int, LoadedKernels],
        exchange: CaptureExchange | None = None,
        placeholders: Mapping[int, Buffer] | None = None,
    ) -> Launcher:
        with self._lock, self._current:
            self._destroy_retired()
            graph = CudaGraph(steps, loaded, exchange, placeholders)
            return _GraphLauncher(Lease(graph, self._retired), self._launch)

    def enqueue(self, work: Callable[[int], object], stream: int) -> None:
        """Enqueue another library's work, which is given the stream's handle in its turn."""
        self._issue(lambda: work(self._streams[stream].handle))

    @property
    def main_stream(self) -> int:
        """The handle of the stream on which every call begins and ends."""
        return int(self._streams[MAIN_STREAM].handle)

    def flush(self) -> None:
        """Wait until the driver has been handed all the work so far."""
        if self._worker.is_busy:
            self._worker.mark().wait()

    @property
    def current(self) -> driver.Current:
        return self._current

    @property
    def pooled_bytes(self) -> int:
        return self._pool.nbytes

    @entry_point
    def free_bytes(self) -> int:
        with self._current:
            return int(self._pycuda.mem_get_info()[0])

    def hold(self, buffer: Buffer, until: Event) -> None:
        self._held.append((until, buffer))

    @entry_point
    def trim(self) -> None:
        for event, _ in list(self._held):
            event.wait()
        self._release_held()
        with self._lock, self._current:
            self.sync()
            self._destroy_retired()
            self._pool.release_free_blocks()
            self._spare_events.clear()
            for spare in self._spare_visible.values():  # to which leases will still return
                spare.clear()
            with self._download_lock:
                for staging in (*self._uploads, self._downloads):
                    staging.clear()

    def close(self) -> None:
        try:
            self.trim()
        finally:
            self.gpu.lock.remove_user(self)

    def _issue(self, work: Callable[[], object], after: Event | None = None) -> Event | None:
        """Hand work to the driver. Returns None if it is there, else the event of its arrival."""

        def later() -> None:
            with suppress(Error), self._current:  # a failed context fails again when it is read
                if after is not None:
                    after.wait()
                work()

        with self._lock:
            if self._worker.is_busy or (after is not None and not after.is_done()):
                self._worker.submit(later)
                return self._worker.mark()
            with self._current:
                work()
        return None

    def _launch(self, lease: Lease, stream: int, regions: Sequence[Buffer]) -> None:
        def launch() -> None:
            if (instance := lease.item.instance_for(regions)) is not None:
                driver.checked(self._bindings.cuGraphLaunch(instance, self._handles[stream]))

        def launch_alone() -> None:
            self._gate.take_turn(self.name, lease.item.grid_shares, self._streams[stream], launch)

        self._issue(launch_alone if lease.item.grid_shares else launch)

    def _trim_the_card(self) -> None:
        for neighbour in self.gpu.contexts:
            neighbour.trim()

    def _release_held(self) -> None:
        with self._lock:
            while self._held and self._held[0][0].is_done():
                self._held.popleft()

    def _destroy_retired(self) -> None:
        if self._retired:
            self.sync()
        while self._retired:
            self._retired.pop().destroy()

    def _outlive_the_interpreter(self) -> None:
        """Leave the context and its free lists, where every PyCUDA object ends, to the driver.

        PyCUDA would warn of each object that was made on another thread.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
