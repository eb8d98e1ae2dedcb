"""Compiling kernels with PyCUDA: those that the cache lacks, as a few modules in parallel.

The cache has an entry for each module's cubin, and one for each kernel that names its module.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from graphc.artifact import GlobalFunction
from graphc.codegen import templates
from graphc.errors import Error
from graphc.runtime import cache, progress
from graphc.runtime.cuda import driver, machine, nvcc
from graphc.runtime.worker import Future, Worker

_MOST_MODULES = 16  # since starting nvcc costs as much as a kernel or two
_MOST_AHEAD = min((os.cpu_count() or 1) - 1, _MOST_MODULES)


class Module(NamedTuple):
    """A cubin, and the functions to take from it, each with its symbol there."""

    cubin: bytes
    functions: Sequence[tuple[GlobalFunction, str]]


class _Location(NamedTuple):
    cubin: bytes
    symbol: str  # which has the kernel's number in the plan that it was compiled for


_started: dict[str, Future[dict[str, _Location]]] = {}  # by the key of each job's one kernel


def compile_ahead(function: GlobalFunction, arch: str) -> None:
    """Start on a kernel that `compile_modules` will be asked for, if a processor is idle."""
    if sum(not job.is_done() for job in list(_started.values())) < _MOST_AHEAD:
        compiler = nvcc.choose(arch, machine.driver_release())
        name = _key_of(function, compiler, arch)
        if name not in _started and not dict(_cached([name])):
            build = functools.partial(_built, {function: name}, compiler.path, arch)
            _started[name] = Worker("compiling").submit(build)


def compile_modules(functions: Sequence[GlobalFunction], arch: str) -> list[Module]:
    """Return modules that hold all these functions."""
    compiler = nvcc.choose(arch, machine.driver_release())
    warn_if_slow(functions, compiler, arch)
    names = {function: _key_of(function, compiler, arch) for function in functions}
    started = {name: job for name in names.values() if (job := _started.pop(name, None))}
    locations = dict(_cached([name for name in names.values() if name not in started]))
    missing = {name: x for x, name in names.items() if not (name in locations or name in started)}
    locations |= _compiled(missing, compiler.path, arch, len(started))
    for job in started.values():
        locations |= job.result()
    modules = defaultdict(list)
    for function, name in names.items():
        modules[locations[name].cubin].append((function, locations[name].symbol))
    return [Module(*each) for each in modules.items()]


def warn_if_slow(functions: Sequence[GlobalFunction], compiler: nvcc.Nvcc, arch: str) -> None:
    if any(each.tensor_maps for each in functions) and (slow := nvcc.slowness(compiler, arch)):
        warnings.warn(str(slow), stacklevel=1)


def modules_of(functions: Collection[GlobalFunction]) -> list[list[GlobalFunction]]:
    """Group functions for nvcc. A user's macro must not reach a kernel that others will share."""
    groups = ([x for x in functions if x.has_user_code == each] for each in (True, False))
    return [module for group in groups for module in _balanced(group)]


def flags_for(functions: Sequence[GlobalFunction]) -> list[str]:
    """Return nvcc's flags. Only a user's CUDA may need anything in cuda_runtime.h."""
    has_user_code = any(function.has_user_code for function in functions)
    return [*nvcc.FLAGS, *[nvcc.WITHOUT_RUNTIME_HEADER] * (not has_user_code)]


def _key_of(function: GlobalFunction, compiler: nvcc.Nvcc, arch: str) -> str:
    toolchain = *flags_for([function]), arch, templates.digest(), compiler.version
    return cache.name_of([_unnumbered(function), *toolchain])


def _unnumbered(function: GlobalFunction) -> str:
    """Return the source without the kernel's number, which differs from plan to plan."""
    number = function.name.rpartition("_k")[2]
    return re.sub(rf"_k{number}(?=\b|_fusion\d+\()", "_k#", function.source)


def _cached(names: Sequence[str]) -> Iterator[tuple[str, _Location]]:
    """Yield each of these kernels that the cache has."""
    read_cubin = functools.cache(cache.read)
    for name in names:
        if entry := cache.read(name):
            module, symbol = entry.decode().split()
            if cubin := read_cubin(module):
                yield name, _Location(cubin, symbol)


def _compiled(
    functions: Mapping[str, GlobalFunction], compiler: str, arch: str, others: int
) -> dict[str, _Location]:
    """Compile these kernels. So many `others` have been started already."""
    names = {function: name for name, function in functions.items()}
    modules = [{x: names[x] for x in module} for module in modules_of(names)]
    locations: dict[str, _Location] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for future in as_completed([pool.submit(_built, x, compiler, arch) for x in modules]):
            locations |= future.result()
            progress.report(f"compiled {len(locations)} of {len(functions) + others} kernels")
    return locations


def _built(module: Mapping[GlobalFunction, str], compiler: str, arch: str) -> dict[str, _Location]:
    """Compile one module, and cache each of its kernels under its key."""
    source = "\n".join(function.source for function in module)
    cubin = _compile(source, compiler, flags_for(list(module)), arch)
    own = cache.name_of([source, *module.values()])
    cache.write({own: cubin} | {name: f"{own} {x.name}".encode() for x, name in module.items()})
    return {name: _Location(cubin, function.name) for function, name in module.items()}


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
