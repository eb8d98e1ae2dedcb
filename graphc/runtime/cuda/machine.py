"""What the NVIDIA driver says of itself and its cards. Asking needs no package."""

from __future__ import annotations

import ctypes
import functools
import shlex
import sys
from typing import Any, NamedTuple

from graphc.errors import Error

INSTALL = f"{shlex.quote(sys.executable)} -m graphc install"
_ON_UBUNTU = "on Ubuntu, `sudo ubuntu-drivers install`"
_CAPABILITY_ATTRIBUTES = 75, 76  # major and minor


class Mismatch(Error):
    """A part of the GPU software is missing, or does not suit another."""

    def __init__(self, problem: str, remedy: str = f"run `{INSTALL}`") -> None:
        super().__init__(f"{problem}: {remedy}")
        self.problem, self.remedy = problem, remedy

    def __reduce__(self) -> tuple[Any, ...]:
        return Mismatch, (self.problem, self.remedy)


class Release(NamedTuple):
    """A release of CUDA."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


OLDEST = Release(12, 0)
# The first Linux driver of each release that graphc may ask for.
_DRIVERS = {OLDEST: 525, Release(12, 4): 550}


@functools.cache
def _libcuda() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Mismatch(
            "no NVIDIA driver is installed (libcuda.so.1 was not found)",
            f"install one ({_ON_UBUNTU}), or start a container with `--gpus all`",
        ) from None


@functools.cache
def driver_release() -> Release:
    """Return the newest CUDA that the driver supports."""
    number = _ask("cuDriverGetVersion")
    return Release(number // 1000, number % 1000 // 10)


def require_driver(release: Release, user: str) -> None:
    if (found := driver_release()) < release:
        raise Mismatch(
            f"{user} needs a driver for CUDA {release}, and this one is for {found}",
            f"install driver {_DRIVERS[release]} or later ({_ON_UBUNTU})",
        )


def start_driver() -> None:
    require_driver(OLDEST, "graphc")
    if status := _libcuda().cuInit(0):
        remedy = {
            100: "check that `nvidia-smi` lists one, which CUDA_VISIBLE_DEVICES must not hide",
            803: "the driver was updated and its old kernel module is still loaded, so reboot",
        }.get(status, "`nvidia-smi` may say why")
        raise Mismatch(f"the NVIDIA driver found no usable GPU ({_name_of(status)})", remedy)


def cards() -> list[tuple[int, str]]:
    """Return each card's compute capability and model."""
    start_driver()
    found = []
    for ordinal in range(_ask("cuDeviceGetCount")):
        device, model = _ask("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        _libcuda().cuDeviceGetName(model, len(model), device)
        major, minor = (_ask("cuDeviceGetAttribute", x, device) for x in _CAPABILITY_ATTRIBUTES)
        found.append((10 * major + minor, model.value.decode(errors="replace")))
    return found


def _ask(function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    if status := getattr(_libcuda(), function)(ctypes.byref(answer), *arguments):
        raise Error(f"the GPU driver reported {_name_of(status)} in {function}")
    return answer.value


def _name_of(status: int) -> str:
    name = ctypes.c_char_p()
    _libcuda().cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {status}"
