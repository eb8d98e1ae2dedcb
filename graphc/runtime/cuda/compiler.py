"""Compiling kernels with PyCUDA: a few modules, in parallel, through the disk cache."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from graphc.codegen import templates
from graphc.errors import Error
from graphc.kernels.source import KernelCode
from graphc.runtime import cache
from graphc.runtime.cuda import driver, machine, nvcc

# Starting nvcc costs as much as a kernel or two. The count is fixed, so that a cache made on one
# machine serves another.
_MOST_MODULES = 16


def compile_modules(
    codes: Sequence[KernelCode], arch: str
) -> list[tuple[Sequence[KernelCode], bytes]]:
    """Cubins, each with the kernels that it holds."""
    batches = _balanced(codes)
    compiler = nvcc.choose(arch, machine.driver_release())
    if any(code.tensor_maps for code in codes) and (slow := nvcc.slowness(compiler, arch)):
        warnings.warn(str(slow), stacklevel=1)
    key = [arch, templates.digest(), compiler.version]

    def cubin(batch: Sequence[KernelCode]) -> bytes:
        source, flags = "\n".join(code.source for code in batch), flags_for(batch)
        build = functools.partial(_compile, source, compiler.path, flags, arch)
        return cache.remember([source, *flags, *key], build)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(zip(batches, pool.map(cubin, batches), strict=True))


def flags_for(codes: Sequence[KernelCode]) -> list[str]:
    """A user's CUDA may need anything in cuda_runtime.h."""
    has_user_code = any(code.has_user_code for code in codes)
    return [*nvcc.FLAGS, *[nvcc.WITHOUT_RUNTIME_HEADER] * (not has_user_code)]


def _balanced(codes: Sequence[KernelCode]) -> list[list[KernelCode]]:
    """The longest first, each to the module that has the least to do."""
    batches: list[list[KernelCode]] = [[] for _ in codes[:_MOST_MODULES]]
    for code in sorted(codes, key=lambda each: each.effort, reverse=True):
        min(batches, key=lambda batch: sum(each.effort for each in batch)).append(code)
    return batches


def _compile(source: str, compiler: str, flags: list[str], arch: str) -> bytes:
    try:
        cubin: bytes = importlib.import_module("pycuda.compiler").compile(
            source,
            nvcc=compiler,
            options=flags,
            arch=arch,
            include_dirs=list(map(str, templates.INCLUDE_PATH)),
            no_extern_c=True,
            cache_dir=False,  # PyCUDA's own cache can be left half written
        )
    except driver.load().pycuda.CompileError as error:
        raise Error(f"{compiler} failed:\n{error.stderr or error}") from None
    return cubin
