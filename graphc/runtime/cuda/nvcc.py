"""Finding an nvcc that suits the card and the driver."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from graphc.errors import Error
from graphc.runtime import cache, toolchain
from graphc.runtime.cuda.machine import OLDEST, Mismatch, Release

# No contraction: an op's bits must not depend on what it is fused with.
FLAGS = ("-std=c++17", "-fmad=false", "-diag-suppress=177,186,550")
WITHOUT_RUNTIME_HEADER = "-D__CUDA_RUNTIME_H__"  # see templates/include/builtins.cuh
_TOOLKITS = Path("/usr/local")
_OLDEST_FOR_WGMMA = Release(12, 9)  # earlier ones serialize its products (warning C7515)


@dataclass(frozen=True)
class Nvcc:
    path: str

    @property
    def version(self) -> str:
        return toolchain.version(self.path)

    @property
    def release(self) -> Release:
        if not (match := re.search(r"release (\d+)\.(\d+)", self.version)):
            raise Error(f"{self.path} does not say which release it is")
        return Release(int(match[1]), int(match[2]))

    def is_slow_for(self, arch: str) -> bool:
        return arch == "sm_90a" and self.release < _OLDEST_FOR_WGMMA

    def check(self, arch: str, driver: Release | None) -> None:
        """Raise if this nvcc's kernels could not run. A driver loads any of its major release."""
        if self.release < OLDEST:
            raise Error(f"{self} is older than {OLDEST}")
        if driver is not None and self.release.major > driver.major:
            raise Error(f"{self} is too new for a driver of CUDA {driver}")
        if arch.removesuffix("a") not in toolchain.answer(self.path, "--list-gpu-code").split():
            raise Error(f"{self} does not know {arch}")

    def try_out(self, arch: str) -> None:
        """Raise if this nvcc cannot compile, as when it lacks its headers or refuses this g++."""
        try:
            self.cubin("__global__ void nothing() {}", arch)
        except Error as error:
            lines = str(error).splitlines()
            cause = next((line for line in lines[1:] if "error" in line), lines[-1])
            raise Error(f"{self} cannot compile ({cause.strip()})") from None

    def cubin(self, source: str, arch: str) -> bytes:
        """Compile a small source that includes nothing."""
        return self.output(source, "-cubin", f"-arch={arch}")

    def output(self, source: str, *flags: str) -> bytes:
        """Return the file that these flags make of a source, from the cache if it is there."""

        def build() -> bytes:
            with tempfile.TemporaryDirectory() as directory:
                (file := Path(directory, "kernel.cu")).write_text(source)
                toolchain.run(self.path, *flags, file, "-o", f"{file}bin")
                return Path(f"{file}bin").read_bytes()

        host = toolchain.version(toolchain.host_compiler())
        return cache.remember([source, *flags, self.path, self.version, host], build)

    def __str__(self) -> str:
        return f"nvcc {self.release} at {self.path}"


@functools.cache
def choose(arch: str, driver: Release | None = None, is_thorough: bool = False) -> Nvcc:
    """Return the first nvcc that suits, preferring those whose kernels have their full speed.

    Trying one out takes a compilation, so unless `is_thorough` the last that is left is trusted.
    """
    objections, suitable = [], []
    for each in installed():
        try:
            each.check(arch, driver)
            suitable.append(each)
        except Error as error:
            objections.append(str(error))
    suitable.sort(key=lambda each: each.is_slow_for(arch))
    for each in suitable:
        try:
            if is_thorough or each is not suitable[-1]:
                each.try_out(arch)
            return each
        except Error as error:
            objections.append(str(error))
    raise Mismatch("; ".join(objections) or "nvcc, the CUDA compiler, is not installed")


def slowness(nvcc: Nvcc, arch: str) -> Mismatch | None:
    problem = f"{nvcc} makes matrix products slow on {arch}, unlike {_OLDEST_FOR_WGMMA} and later"
    return Mismatch(problem) if nvcc.is_slow_for(arch) else None


def own_folders() -> list[Path]:
    """Return where `graphc install` keeps a toolkit: the environment, or else the user's data."""
    return [Path(sys.prefix, "share", "graphc"), platformdirs.user_data_path("graphc")]


def installed() -> list[Nvcc]:
    """Return each nvcc on the PATH, in toolkits, from `graphc install`, and in NVIDIA's wheel."""
    distinct: dict[Path, Nvcc] = {}
    for path in _candidates():
        if os.path.isfile(path) and os.access(path, os.X_OK):
            distinct.setdefault(path.resolve(), Nvcc(str(path.absolute())))
    return list(distinct.values())


def _candidates() -> Iterator[Path]:
    yield from (Path(folder, "nvcc") for folder in os.get_exec_path() if folder)
    homes = [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    yield from (home / "bin" / "nvcc" for home in (*homes, _TOOLKITS / "cuda"))
    places = [(folder, "cuda-*/bin/nvcc") for folder in (*own_folders(), _TOOLKITS)]
    if wheels := importlib.util.find_spec("nvidia"):
        places += [(Path(x), "cu*/bin/nvcc") for x in wheels.submodule_search_locations or ()]
    for folder, pattern in places:
        yield from sorted(folder.glob(pattern), reverse=True)
