"""`graphc devices` and `graphc install`."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphc.card import H100, Card
from graphc.cli.command import CommandResult, command, option
from graphc.errors import Error, byte_count
from graphc.runtime import toolchain
from graphc.runtime.cuda import gpu, machine, nvcc, packages
from graphc.runtime.cuda.machine import Mismatch, Release
from graphc.target import OLDEST_CAPABILITY


@command()
def devices() -> CommandResult:
    """List this machine's devices, and compare its driver, nvcc, PyCUDA and cards."""
    software = list(_software())
    rows = [_row("cpu", lambda: f"NumPy {np.__version__}"), _row("emulator", _host_compiler)]
    rows += _gpus([row for row in software if not row["usable"]])
    lines = [*map(_line, rows), "", *map(_line, software)]
    if remedies := dict.fromkeys(row["remedy"] for row in software if row["remedy"]):
        lines += ["", *(f"To mend that, {remedy}" for remedy in remedies)]
    return CommandResult("\n".join(lines), {"devices": rows, "software": software})


@command(
    option("--cuda", "X.Y", "install for a driver of this release, on a machine that has no GPU"),
    option("--nccl", help="NCCL too, for several processes, unless it is installed"),
)
def install(cuda: str | None, nccl: bool) -> CommandResult:
    """Install what this machine's GPUs need: nvcc, cuda-bindings and PyCUDA, to suit the driver."""
    from graphc.runtime.cuda import installing  # slow to import

    if cuda is None:
        archs, driver = _architectures(), machine.driver_release()
        if not archs:
            models = " or ".join(model for _, model in machine.cards())
            raise Error(f"graphc needs a card of sm_75 or later, which the {models} is not")
    elif match := re.fullmatch(r"(1[2-9])(?:\.(\d))?", cuda):
        archs, driver = [H100.arch], Release(int(match[1]), int(match[2] or 0))
    else:
        raise Error(f"--cuda takes a release from 12.0 on, such as 12.4 or 13, not {cuda!r}")
    installing.install(driver, archs, nccl, functools.partial(print, file=sys.stderr))
    compilers = sorted({str(nvcc.choose(arch, driver, True)) for arch in archs})
    text = f"Ready for a driver of CUDA {driver}, with {' and '.join(compilers)}"
    return CommandResult(text, {"cuda": str(driver), "nvcc": compilers})


def _line(row: dict[str, Any]) -> str:
    state = "unusable" if not row["usable"] else "slow" if row["remedy"] else "ready"
    return f"{row['name']:14} {state:9} {row['detail']}"


def _row(name: str, describe: Callable[[], str | Mismatch]) -> dict[str, Any]:
    """Run one check: `describe` raises if unusable, and returns a `Mismatch` if merely slow."""
    try:
        return {"name": name, "usable": True} | _detail(describe())
    except Error as error:
        return {"name": name, "usable": False} | _detail(error)


def _detail(found: object) -> dict[str, Any]:
    if isinstance(found, Mismatch):
        return {"detail": found.problem, "remedy": found.remedy}
    return {"detail": str(found), "remedy": None}


def _host_compiler() -> str:
    return toolchain.version(toolchain.host_compiler()).splitlines()[0]


def _architectures() -> list[str]:
    capabilities = sorted({x for x, _ in machine.cards() if x >= OLDEST_CAPABILITY})
    return [Card.typical(f"sm_{each}").arch for each in capabilities]


def _software() -> Iterator[dict[str, Any]]:
    def describe_driver() -> str:
        machine.start_driver()
        return f"for CUDA {machine.driver_release()}"

    def describe_nvcc(arch: str) -> str | Mismatch:
        chosen = nvcc.choose(arch, driver, True)
        return nvcc.slowness(chosen, arch) or str(chosen)

    def describe_pycuda() -> str:
        built_for = Release(*packages.pycuda().get_version()[:2])
        return f"{sys.modules['pycuda'].VERSION_TEXT}, built for CUDA {built_for}"

    def describe_bindings() -> str:
        packages.bindings(driver)
        return str(packages.bindings_release())

    yield (first := _row("driver", describe_driver))
    if first["usable"]:
        driver = machine.driver_release()
        for arch in _architectures():
            yield _row(f"nvcc {arch}", functools.partial(describe_nvcc, arch))
        yield from (_row("PyCUDA", describe_pycuda), _row("cuda-bindings", describe_bindings))


def _gpus(failing: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield a row for each GPU, given the rows of the software that is unusable."""
    if failing and failing[0]["name"] == "driver":
        yield failing[0] | {"name": "cuda"}
        return
    for ordinal, (capability, model) in enumerate(machine.cards()):
        name, own = f"cuda:{ordinal}", rf"PyCUDA|cuda-bindings|nvcc sm_{capability}a?"
        if lacking := [row["name"] for row in failing if re.fullmatch(own, row["name"])]:
            detail = f"{model}, sm_{capability}; it lacks a suitable {' and '.join(lacking)}"
            yield {"name": name, "usable": False, "detail": detail, "remedy": None}
        elif (row := _row(name, functools.partial(_describe_gpu, ordinal)))["usable"]:
            each = gpu.numbered(ordinal)
            yield row | {"uuid": each.uuid, "locked_by": each.lock.holder()}
        else:
            yield row


def _describe_gpu(ordinal: int) -> str:
    each = gpu.numbered(ordinal)
    each.check_supported()
    size = f"{each.card.multiprocessors} multiprocessors, {byte_count(each.total_bytes)}"
    lock = f"locked by {holder}" if (holder := each.lock.holder()) else "not locked"
    display = ", drives a display" * each.card.has_watchdog
    return f"{each.model}, {each.card.arch}, {size}{display}, {lock}"
