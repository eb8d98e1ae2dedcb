"""Compiling an export's kernels with nvcc alone, since PyCUDA cannot start without a driver."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from graphc.artifact import GlobalFunction
from graphc.codegen import templates
from graphc.runtime import registry
from graphc.runtime.cuda import compiler, machine, nvcc
from graphc.runtime.cuda.machine import Release

# The driver unpacks a fatbin itself, and machine code shrinks to a fraction.
_PACKED = "-fatbin", "-Xfatbin=-compress-all"


def compiled(
    functions: Sequence[GlobalFunction], arch: str
) -> tuple[list[tuple[bytes, list[GlobalFunction]]], Release]:
    """Return modules that hold just these functions, and the oldest driver that loads them."""
    own = nvcc.choose(arch, machine.driver_release() if registry.has_card() else None)
    compiler.warn_if_slow(functions, own, arch)
    target = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
    includes = [f"-I{path}" for path in templates.INCLUDE_PATH]

    def built(module: list[GlobalFunction]) -> tuple[bytes, list[GlobalFunction]]:
        source = "\n".join([f"// {templates.digest()}", *(each.source for each in module)])
        return own.output(source, *_PACKED, target, *compiler.flags_for(module), *includes), module

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(built, compiler.modules_of(functions))), Release(own.release.major, 0)
