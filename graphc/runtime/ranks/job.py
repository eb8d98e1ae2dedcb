"""What the environment says of the job that this process is part of."""

from __future__ import annotations

import importlib
import math
import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from graphc.errors import Error

TIMEOUT_VARIABLE = "GRAPHC_TIMEOUT"
DEFAULT_TIMEOUT = 300.0
# The process that is the rank. Its children inherit the launcher's variables, but are no ranks.
OWNER_VARIABLE = "GRAPHC_RANK_PROCESS"

OPEN_MPI, HYDRA, SLURM = "Open MPI's mpiexec", "MPICH's mpiexec", "srun"
# The rank, the number of ranks, and the rank within its machine. An mpiexec may run under srun.
_VARIABLES = {
    OPEN_MPI: ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    HYDRA: ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    SLURM: ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    "a PMI launcher": ("PMI_RANK", "PMI_SIZE", "PMI_RANK"),
}


class Seat(NamedTuple):
    """This process's place in its job."""

    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def seat() -> Seat:
    if os.environ.get(OWNER_VARIABLE) in (None, str(os.getpid())):
        for launcher, names in _VARIABLES.items():
            if all(os.environ.get(name, "").isdecimal() for name in names):
                return Seat(launcher, *(int(os.environ[name]) for name in names))
    return Seat()


def timeout(given: Any = None) -> float:
    """Return the seconds that a rank waits for the others."""
    value = (os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT) if given is None else given
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds > 0:
        name = TIMEOUT_VARIABLE if given is None else "the timeout"
        raise Error(f"{name} must be a positive number of seconds, not {value!r}")
    return seconds


def distributed(module: str) -> Any:
    """Import a module of the `distributed` extra."""
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:  # mpi4py raises the latter if it finds no MPI
        raise Error(
            f"several processes need {module}, which cannot be loaded ({error}):"
            " run `pip install '.[distributed]'` in graphc's folder"
        ) from None


def load_mpi() -> Any:
    """Import mpi4py's `MPI` without starting it."""
    if "mpi4py.MPI" not in sys.modules:
        settings = distributed("mpi4py").rc
        settings.initialize, settings.finalize = False, True
    return distributed("mpi4py.MPI")


def report(problem: str) -> None:
    """Say why the job ends. `graphc.spawn` knows such a line by its beginning."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # it is closed
            stream.flush()
    os.write(2, f"graphc: {problem}\n".encode(errors="replace"))
