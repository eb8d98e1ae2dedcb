"""The `emulator` device: the generated CUDA, compiled as C++ and run on the CPU."""

from __future__ import annotations

import ctypes
import functools
import itertools
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from graphc.artifact import MAIN_STREAM, STREAM_COUNT, GlobalFunction, Launch, Schedule, TensorMap
from graphc.codegen import templates
from graphc.errors import Error, byte_count
from graphc.ir.dtypes import as_dtype
from graphc.runtime import cache, shuffled, toolchain
from graphc.runtime.context import Buffer, Event
from graphc.runtime.host import Evaluator, HostContext, bytes_of

_POISON = 0xFF  # a NaN in every float type
_FLAGS = ("-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-w")
_dlclose = ctypes.CDLL(None).dlclose

_Addresses = tuple[int, int]  # the addresses at which a buffer starts and ends


class EmulatorContext(HostContext):
    """An emulated GPU. Fresh memory is poisoned, and a kernel's buffers lie between guards."""

    takes_whole_plans = False  # so that the streams of one context are shuffled too

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._streams = [shuffled.Stream() for _ in range(STREAM_COUNT)]

    def allocate(self, nbytes: int) -> Buffer:
        buffer = super().allocate(nbytes)
        buffer.owner.fill(_POISON)
        return buffer

    def discard(self, buffer: Buffer) -> None:
        self.enqueue(lambda: bytes_of(buffer).fill(_POISON), MAIN_STREAM)

    def enqueue(self, work: Callable[[], object], stream: int) -> None:
        self._streams[stream].append(work)

    def record(self, stream: int = MAIN_STREAM) -> Event:
        return self._streams[stream].mark()

    def wait_for(self, event: Event, stream: int = MAIN_STREAM) -> None:
        self._streams[stream].append(event)

    def evaluators(self, launches: Sequence[Launch], schedule: Schedule) -> list[Evaluator]:
        library = Library(schedule.functions_of(launches))
        return [functools.partial(self._run, library, each, itertools.count()) for each in launches]

    def _run(
        self, library: Library, launch: Launch, runs: Iterator[int], regions: Sequence[Buffer]
    ) -> None:
        buffers = [regions[span.region] for span in launch.arguments]
        if any(buffer.context is not self for buffer in buffers):
            raise Error(f"kernel {launch.function} on {self} was handed memory of another context")
        pairs = zip(buffers, launch.arguments, strict=True)
        spans = [
            (buffer.address + span.offset, buffer.address + span.end) for buffer, span in pairs
        ]
        library.launch(launch.function, spans, next(runs) % 2)


class Library:
    """Kernels, compiled together with the fibers that run them."""

    def __init__(self, functions: Sequence[GlobalFunction]) -> None:
        self._functions = {function.name: function for function in functions}
        source = templates.render("emulator/library.cpp.j2", kernels=functions)
        # Loaded from a private copy, so that nothing can replace the file while it is mapped.
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(_build(source, links=True))
            file.flush()
            self._library = ctypes.CDLL(file.name)
        self._library.launch.restype = ctypes.c_char_p
        self._library.guard.restype = ctypes.c_void_p
        self._library.guard.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        # ctypes never unloads a library. At the exit another thread may still be in this one.
        weakref.finalize(self, _dlclose, ctypes.c_void_p(self._library._handle)).atexit = False

    def launch(self, name: str, spans: Sequence[_Addresses], parity: int) -> None:
        """Run a kernel on copies of its buffers that lie between guards."""
        function = self._functions[name]
        entry, shifts = getattr(self._library, f"enter_{name}"), dict[int, int]()
        for start, end in _merged(spans):
            if not (copy := self._library.guard(start, end - start, parity)):
                raise Error(f"the emulator has no room to copy {byte_count(end - start)}")
            shifts |= {first: copy - start for first, _ in spans if start <= first <= end}
        addresses = [start + shifts[start] for start, _ in spans]
        maps = [_emulated(each, addresses[each.read]) for each in function.tensor_maps]
        slots = [*addresses, *map(ctypes.addressof, maps)]
        arguments = (ctypes.c_void_p * len(slots))(*slots)
        together = function.blocks if function.is_cooperative else function.cluster
        shape = function.blocks, together, function.threads, function.shared_bytes
        if failure := self._library.launch(entry, arguments, *shape, parity):
            raise Error(f"kernel {name} failed in the emulator: {failure.decode()}")


def _emulated(tensor_map: TensorMap, address: int) -> ctypes.Array[ctypes.c_int64]:
    size = as_dtype(tensor_map.dtype).itemsize
    extents, strides = (*tensor_map.extents, 1)[:4], (*tensor_map.strides, 0)[:3]
    fields = address + tensor_map.offset * size, size, *extents, *(x * size for x in strides)
    fields += sum(tensor_map.im2col or [(0,) * 6], ())
    return (ctypes.c_int64 * len(fields))(*fields)


def _merged(spans: Sequence[_Addresses]) -> list[_Addresses]:
    """Merge spans that overlap, so that a kernel sees the same aliasing in its copies."""
    merged: list[_Addresses] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


def _build(source: str, links: bool) -> bytes:
    compiler = toolchain.host_compiler()
    directories = *templates.INCLUDE_PATH, templates.EMULATOR

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as directory:
            main, fibers, output = (
                Path(directory, name) for name in ("main.cpp", "fibers.o", "out")
            )
            main.write_text(source)
            if links:
                fibers.write_bytes(_fibers())
            mode = ["-shared", "-Wl,-Bsymbolic", fibers] if links else ["-c", "-O2"]
            includes = (f"-I{path}" for path in directories)
            toolchain.run(compiler, *_FLAGS, *includes, main, *mode, "-o", output)
            return output.read_bytes()

    return cache.remember([source, *_FLAGS, templates.digest(), toolchain.version(compiler)], build)


@functools.cache
def _fibers() -> bytes:
    return _build((templates.EMULATOR / "fibers.cpp").read_text(), links=False)
