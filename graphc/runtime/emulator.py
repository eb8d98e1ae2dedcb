"""The `emulator` device: the generated CUDA, compiled as C++ and run on the CPU."""

from __future__ import annotations

import ctypes
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from graphc.errors import Error
from graphc.kernels import templates
from graphc.kernels.source import KernelCode
from graphc.runtime import cache, toolchain
from graphc.runtime.context import Buffer, Event, Executable
from graphc.runtime.host import Finished, HostContext
from graphc.schedule.plan import Plan

_POISON = 0xFF  # a NaN in every float type
_FLAGS = ("-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-w")


class EmulatorContext(HostContext):
    """Fresh memory is poisoned, and so are the margins, which must stay that way."""

    margin = 1024

    def allocate(self, nbytes: int) -> Buffer:
        buffer = super().allocate(nbytes)
        buffer.owner.fill(_POISON)
        return buffer

    def load(self, plan: Plan) -> Executable:
        return _EmulatedExecutable(self, plan)


class Library:
    """Kernels, compiled together with the fibers that run them."""

    def __init__(self, codes: Sequence[KernelCode]) -> None:
        source = templates.render("emulator/library.cpp.j2", kernels=codes)
        # Loaded from a private copy, so that nothing can replace the file while it is mapped.
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(_build(source, links=True))
            file.flush()
            self._library = ctypes.CDLL(file.name)
        self._library.launch.restype = ctypes.c_char_p

    def launch(self, code: KernelCode, addresses: Sequence[int], parity: int) -> None:
        entry = getattr(self._library, f"enter_{code.name}")
        arguments = (ctypes.c_void_p * len(addresses))(*addresses)
        shape = code.blocks, code.threads, code.shared_bytes
        if failure := self._library.launch(entry, arguments, *shape, parity):
            raise Error(f"kernel {code.name} failed in the emulator: {failure.decode()}")


class _EmulatedExecutable(Executable):
    def __init__(self, context: EmulatorContext, plan: Plan) -> None:
        self._context, self._plan = context, plan
        self._library = Library(plan.codes)
        self._runs = 0

    def run(self, regions: Sequence[Buffer]) -> Event:
        if any(region.context is not self._context for region in regions):
            raise Error(f"{self._context} was handed memory of another context")
        scratch = regions[-1].host
        assert scratch is not None
        scratch.fill(_POISON)
        self._runs += 1
        for kernel in self._plan.kernels:
            addresses = [regions[region].address + offset for region, offset in kernel.arguments]
            self._library.launch(kernel.code, addresses, self._runs % 2)
            if not all(_has_clean_margins(regions[place.region]) for place in kernel.arguments):
                raise Error(f"kernel {kernel.name} wrote outside its buffers")
        return Finished()


def _has_clean_margins(buffer: Buffer) -> bool:
    while isinstance(buffer.owner, Buffer):
        buffer = buffer.owner
    start = buffer.address - buffer.owner.__array_interface__["data"][0]
    margins = buffer.owner[:start], buffer.owner[start + buffer.nbytes :]
    return all(margin.min() == _POISON for margin in margins)


def _build(source: str, links: bool) -> bytes:
    compiler = toolchain.host_compiler()
    directories = templates.INCLUDE, templates.EMULATOR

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

    headers = map(templates.digest, directories)
    return cache.remember([source, *_FLAGS, *headers, toolchain.version(compiler)], build)


@functools.cache
def _fibers() -> bytes:
    return _build((templates.EMULATOR / "fibers.cpp").read_text(), links=False)
