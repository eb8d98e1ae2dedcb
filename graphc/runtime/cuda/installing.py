"""Installing what a GPU needs beyond its driver: nvcc, cuda-bindings, PyCUDA and perhaps NCCL.

Whatever already suits is left alone. A toolkit goes in a folder of its own, since NVIDIA's wheels
would replace the versions that PyTorch has pinned.
"""

from __future__ import annotations

import asyncio
import importlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from graphc.errors import Error
from graphc.runtime import toolchain
from graphc.runtime.cuda import nvcc, packages
from graphc.runtime.cuda.machine import Mismatch, Release

_PYCUDA = "pycuda>=2025.1.2"  # the first that builds for CUDA 13
_PYCUDA_HEADERS = "cuda.h", "cudaProfiler.h"
_TESTED = {12: Release(12, 9), 13: Release(13, 0)}
_TOOLKIT_WHEELS = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm,profiler]"
_CONDA_PACKAGES = "cuda-nvcc-impl", "cuda-profiler-api"

Report = Callable[[str], None]


def install(driver: Release, archs: Sequence[str], wants_nccl: bool, report: Report) -> None:
    """Install what is missing for a driver of this release, and cards of these architectures."""
    toolchain.host_compiler()
    needs_pycuda = not _works("packages.pycuda()")
    if needs_pycuda:
        _check_python_headers()
    if not _works(f"packages.bindings({driver!r})"):
        _install_bindings(driver, report)
    for release in dict.fromkeys(_toolkit_releases(driver)):
        if _toolkit_problem(driver, archs, needs_pycuda):
            _install_toolkit(release, report)
    if problem := _toolkit_problem(driver, archs, needs_pycuda):
        raise Error(
            f"{problem}. If nvcc refuses this g++, install an older one and name it in NVCC_CCBIN"
        )
    if needs_pycuda:
        _build_pycuda(_header_folders(driver), report)
    # The two NCCL wheels share their file names, so one would overwrite PyTorch's.
    if wants_nccl and not any(_is_installed(f"nvidia-nccl-cu{major}") for major in _TESTED):
        report("Installing NCCL")
        _pip(f"nvidia-nccl-cu{min(driver.major, max(_TESTED))}>=2.28")
    importlib.invalidate_caches()


def _works(call: str) -> bool:
    """Try an expression in another process: this one could not unload a replaced package."""
    imports = "from graphc.runtime.cuda import packages; from graphc.runtime.cuda.machine import *"
    command = [sys.executable, "-c", f"{imports}; {call}"]
    return subprocess.run(command, capture_output=True).returncode == 0


def _check_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        python = f"python{sysconfig.get_python_version()}"
        raise Mismatch(
            "PyCUDA is built from source, and Python's headers are not installed",
            f"run `sudo apt install {python}-dev` or `sudo dnf install {python}-devel`",
        )


def _install_bindings(driver: Release, report: Report) -> None:
    wanted, pins = f">={packages.OLDEST_BINDINGS},<{driver.major + 1}", _pins("cuda-bindings")
    report(f"Installing cuda-bindings{wanted}")
    try:
        _pip(f"cuda-bindings{wanted}", *pins.values())
    except Error as error:
        if "ResolutionImpossible" not in str(error) or not pins:
            raise
        raise Mismatch(
            f"a driver of CUDA {driver} needs cuda-bindings{wanted}, but "
            + " and ".join(f"{package} requires {pin}" for package, pin in pins.items()),
            f"install a CUDA {driver.major} build of {' and '.join(pins)}, or update the driver",
        ) from None


def _pins(name: str) -> dict[str, str]:
    """Return what the installed packages require of one. pip would not hold to that by itself."""
    from packaging.requirements import Requirement

    pins = {}
    for package in importlib.metadata.distributions():
        for each in (Requirement(x) for x in package.requires or () if x.startswith(name)):
            if each.name == name and (each.marker is None or each.marker.evaluate({"extra": ""})):
                pins[package.name] = f"{name}{each.specifier}"
    return pins


def _is_installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))


def _toolkit_releases(driver: Release) -> list[Release]:
    """Return the releases to try in turn. The driver's own knows the newest cards and g++."""
    tested = _TESTED[min(driver.major, max(_TESTED))]
    return [tested, max(tested, driver)]


def _toolkit_problem(driver: Release, archs: Sequence[str], needs_headers: bool) -> str | None:
    nvcc.choose.cache_clear()
    try:
        for arch in archs:
            if slow := nvcc.slowness(nvcc.choose(arch, driver, True), arch):
                raise slow
    except Mismatch as mismatch:
        return mismatch.problem
    if needs_headers and not _header_folders(driver):
        return f"no toolkit for CUDA {driver.major} has {' and '.join(_PYCUDA_HEADERS)}"
    return None


def _install_toolkit(release: Release, report: Report) -> None:
    in_environment, with_data = nvcc.own_folders()
    folder = (in_environment if os.access(sys.prefix, os.W_OK) else with_data) / f"cuda-{release}"
    report(f"Installing nvcc {release} in {folder}")
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if release.major == 12:
                _fetch_from_conda_forge(release, folder, scratch)
            else:
                _pip("--target", scratch, "--no-warn-conflicts", f"{_TOOLKIT_WHEELS}=={release}.*")
                Path(scratch, "nvidia", f"cu{release.major}").rename(folder)
    except OSError as error:
        raise Error(f"cannot install nvcc in {folder}: {error}") from None


def _fetch_from_conda_forge(release: Release, folder: Path, scratch: str) -> None:
    """Install a toolkit from conda, since NVIDIA's wheels of CUDA 12 have no nvcc."""
    _pip("--target", scratch, "py-rattler>=0.30,<0.31")
    sys.path.append(scratch)
    try:
        rattler = importlib.import_module("rattler")
    finally:
        sys.path.remove(scratch)

    async def fetch() -> None:
        wanted = [f"{name} {release}.*" for name in _CONDA_PACKAGES]
        system = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], wanted, virtual_packages=system)
        await rattler.install(
            records, folder, cache_dir=Path(scratch, "cache"), show_progress=False
        )

    try:
        asyncio.run(fetch())
    except Exception as error:  # rattler's have no common base
        raise Mismatch(
            f"nvcc {release} could not be fetched from conda-forge ({error})",
            "install any CUDA 12 toolkit, and name its folder in CUDA_HOME",
        ) from None


def _header_folders(driver: Release) -> list[str]:
    """Return the folders of the first toolkit with PyCUDA's headers that the driver can load."""
    includes = [f"--pre-include={name}" for name in _PYCUDA_HEADERS]
    for each in nvcc.installed():
        try:
            each.check("sm_75", driver)
            files = toolchain.run(each.path, "-M", "-x", "c++", *includes, os.devnull)
        except Error:
            continue
        paths = [Path(x.replace("\\ ", " ")) for x in re.findall(r"(?:\\ |\S)+", files)]
        return sorted({str(path.parent) for path in paths if path.name in _PYCUDA_HEADERS})
    return []


def _build_pycuda(headers: Sequence[str], report: Report) -> None:
    """Build PyCUDA, which PyPI has as source only, without cuRAND, which nothing would find."""
    report("Building PyCUDA, which takes about two minutes")
    with tempfile.TemporaryDirectory() as scratch:
        # The linker wants libcuda.so, which a driver may lack. An empty one of its name will do.
        empty = ["-shared", "-Wl,-soname,libcuda.so.1", "-x", "c++", os.devnull]
        toolchain.run(toolchain.host_compiler(), *empty, "-o", Path(scratch, "libcuda.so"))
        settings = {
            "CUDA_ROOT": scratch,
            "CUDA_INC_DIR": list(headers),
            "CUDA_ENABLE_CURAND": False,
            "CXXFLAGS": ["-O1", "-g0", "-w"],
            "LDFLAGS": [f"-L{scratch}", "-Wl,--no-as-needed", "-lcuda"],
        }
        options = shlex.join(f"--conf:{name}={value!r}" for name, value in settings.items())
        # pip's cache may hold a build for another driver.
        fresh = "--no-cache-dir", "--no-binary=pycuda", "--force-reinstall", "--no-deps"
        _pip(*fresh, f"--config-settings=--global-option={options}", _PYCUDA)
    _pip(_PYCUDA)  # its dependencies


def _pip(*arguments: str) -> None:
    commands = [["ensurepip"]] * (
        importlib.util.find_spec("pip") is None
    )  # as in uv's environments
    for module in (*commands, ["pip", "install", "--quiet", *arguments]):
        done = subprocess.run([sys.executable, "-m", *module], capture_output=True, text=True)
        if done.returncode:
            ending = "\n".join((done.stdout + done.stderr).splitlines()[-30:])
            raise Error(f"{module[0]} failed:\n{ending}")
