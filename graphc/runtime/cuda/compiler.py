"""Compiling kernels with PyCUDA: a few modules, in parallel, through the disk cache."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from graphc.artifact import GlobalFunction
from graphc.codegen import templates
from graphc.errors import Error
from graphc.runtime import cache
from graphc.runtime.cuda import driver, machine, nvcc

# Starting nvcc costs as much as a kernel or two. The count is fixed, so that a cache made on one
# machine serves another.
_MOST_MODULES = 16


def compile_modules(
    functions: Sequence[GlobalFunction], arch: str
) -> list[tuple[Sequence[GlobalFunction], bytes]]:
    """Return cubins, each with the functions that it holds."""
    modules = _balanced(functions)
    compiler = nvcc.choose(arch, machine.driver_release())
    if any(function.tensor_maps for function in functions) and (
        slow := nvcc.slowness(compiler, arch)
    ):
        warnings.warn(str(slow), stacklevel=1)
    key = [arch, templates.digest(), compiler.version]

    def cubin(module: Sequence[GlobalFunction]) -> bytes:
        source, flags = "\n".join(function.source for function in module), flags_for(module)
        build = functools.partial(_compile, source, compiler.path, flags, arch)
        return cache.remember([source, *flags, *key], build)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(zip(modules, pool.map(cubin, modules), strict=True))


def flags_for(functions: Sequence[GlobalFunction]) -> list[str]:
    """Return nvcc's flags. Only a user's CUDA may need anything in cuda_runtime.h."""
    has_user_code = any(function.has_user_code for function in functions)
    return [*nvcc.FLAGS, *[nvcc.WITHOUT_RUNTIME_HEADER] * (not has_user_code)]


def _balanced(functions: Sequence[GlobalFunction]) -> list[list[GlobalFunction]]:
    """Deal the functions out, the longest first, each to the module that has the least to do."""
    modules: list[list[GlobalFunction]] = [[] for _ in functions[:_MOST_MODULES]]
    for function in sorted(functions, key=lambda each: each.effort, reverse=True):
        min(modules, key=lambda module: sum(each.effort for each in module)).append(function)
    return modules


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
