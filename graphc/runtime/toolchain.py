"""Finding and running the compilers."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from graphc.errors import Error
from graphc.runtime import cache

# No contraction: an op's bits must not depend on what it is fused with.
NVCC_FLAGS = ("-std=c++17", "-fmad=false", "-diag-suppress=177,186,550")


def nvcc() -> str:
    """From the PATH, else from a CUDA toolkit, else from NVIDIA's wheel."""
    for candidate in _nvcc_candidates():
        if found := shutil.which(candidate):
            return found
    raise Error(
        "nvcc, the CUDA compiler, is not on the PATH: install the CUDA toolkit,"
        " or run `pip install '.[nvcc]'` in graphc's folder"
    )


def _nvcc_candidates() -> Iterator[str]:
    yield "nvcc"
    yield os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "nvcc")
    if wheels := importlib.util.find_spec("nvidia"):
        for root in wheels.submodule_search_locations or ():
            yield from map(str, sorted(Path(root).glob("cu*/bin/nvcc"), reverse=True))


def host_compiler() -> str:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise Error(f"the C++ compiler {names[0]} was not found: install g++, or set CXX to another")


@functools.cache
def version(compiler: str) -> str:
    """What `--version` prints. Cached by the file's identity, so a warm start runs nothing."""
    stat = os.stat(compiler)
    identity = [os.path.realpath(compiler), str(stat.st_size), str(stat.st_mtime_ns)]
    return cache.remember(identity, lambda: run(compiler, "--version").encode()).decode()


def run(compiler: str, *arguments: str | Path) -> str:
    """All that the compiler prints."""
    done = subprocess.run([compiler, *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Error(f"{compiler} failed:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr
