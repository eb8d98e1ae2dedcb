"""Exports whose kernels are compiled for the emulator, and the driver that runs those."""

import ctypes
import functools
import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from graphc.deploy import cubins, library
from graphc.runtime import cache, emulator, toolchain
from graphc.runtime.cuda import nvcc
from graphc.runtime.cuda.machine import OLDEST

# What the loops' control kernels need of CUDA, and entries that take a driver's arguments.
_PRELUDE = """
#include <utility>
#include "cuda.h"
using cudaGraphConditionalHandle = unsigned*;
inline void cudaGraphSetConditional(unsigned* handle, unsigned value) { *handle = value; }
struct int4 { int words[4]; };
static struct { unsigned x; } blockDim, gridDim;

template <typename... P, std::size_t... N>
void enter(void (*kernel)(P...), void** arguments, std::index_sequence<N...>) {
  kernel(*static_cast<P*>(arguments[N])...);
}
template <typename... P>
void enter(void (*kernel)(P...), void** arguments) {
  enter(kernel, arguments, std::index_sequence_for<P...>());
}
template <int Cluster, int IsCooperative, typename... P>
const int* facts(void (*)(P...)) {
  return new int[sizeof...(P) + 3]{Cluster, IsCooperative, int(sizeof(P))...};
}
"""
_ENTRIES = """
{0.source}
extern "C" const int* facts_{0.name}() {{
  return facts<{0.cluster}, {0.is_cooperative:d}>({0.name});
}}
extern "C" void enter_{0.name}(void** arguments) {{
  blockDim.x = {0.threads}, gridDim.x = {0.blocks};
  if (threadIdx.x < {0.threads}) enter({0.name}, arguments);
}}
"""


class Settings(ctypes.Structure):
    _NAMES = "release capability multiprocessors shared_kib cards failing_call status"
    _fields_ = tuple((name, ctypes.c_long) for name in _NAMES.split())


def _compiled(functions, arch):
    image = emulator._build(_PRELUDE + "".join(map(_ENTRIES.format, functions)), links=True)
    return [(len(image).to_bytes(8, "little") + image, list(functions))], OLDEST


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def driver_path():
    source, path = Path(__file__).with_name("driver.cpp"), Path(_folder().name, "libemulated.so")

    def build():
        steps = toolchain.run(nvcc.installed()[0].path, "--dryrun", "-E", "-x", "cu", os.devnull)
        flags = "-std=c++17", "-shared", "-fPIC", *re.findall(r'INCLUDES="(-I[^"]+)"', steps)[:1]
        toolchain.run(toolchain.host_compiler(), *flags, source, "-ldl", "-o", path)
        return path.read_bytes()

    path.write_bytes(cache.remember([source.read_text()], build))
    return str(path)


@contextmanager
def for_the_emulator():
    """Yield the driver. It must be left with nothing that it was not found with."""
    driver = ctypes.CDLL(driver_path())
    driver.test_settings.restype = ctypes.POINTER(Settings)
    driver.settings = driver.test_settings().contents
    settings, live = bytes(driver.settings), driver.test_live()
    try:
        with (
            mock.patch.object(cubins, "compiled", _compiled),
            mock.patch.object(library, "_DRIVER", driver_path()),
        ):
            yield driver
    finally:
        ctypes.memmove(ctypes.addressof(driver.settings), settings, len(settings))
    assert driver.test_live() == live, "memory, a handle or a pushed context was left behind"
