"""The command that starts ranks on this machine, under the MPI that mpi4py loads."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from graphc.errors import Error
from graphc.ir.types import as_count
from graphc.runtime.ranks import job


class MpiCommand(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def python(*arguments: str) -> list[str]:
    """Return the command line that runs a script, or `-m` and a module, as one rank."""
    home = str(Path(__file__).parents[2])  # of this very graphc, which may not be installed
    start = (
        f"import sys; sys.path.insert(0, {home!r}); import graphc.processes.runner as r; r.main()"
    )
    return [sys.executable, "-P", "-c", start, *arguments]


def mpiexec(program: Sequence[str], n: Any, timeout: Any) -> MpiCommand:
    """Return the mpiexec command that runs `program` as `n` ranks on this machine."""
    count = as_count(n, "the number of processes")
    if job.seat().size > 1:
        raise Error("this process is a rank already, and cannot start another job")
    environment = {**os.environ, job.TIMEOUT_VARIABLE: str(job.timeout(timeout))}
    environment.pop(job.OWNER_VARIABLE, None)
    library = job.load_mpi().get_vendor()[0]
    # Inside a cluster's allocation, either would otherwise spread the ranks over its machines.
    if library == "Open MPI":
        version = "Open MPI|OpenRTE"
        options = ["--host", f"localhost:{count}", "--oversubscribe", "--bind-to", "none"]
        options.append("--allow-run-as-root")  # as in most containers
    else:
        version, options = "HYDRA|Intel", ["-launcher", "fork", "-hosts", "localhost"]
    candidates = list(dict.fromkeys(_candidates()))
    for path in candidates:
        said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        if re.search(version, said):
            return MpiCommand([path, *options, "-n", str(count), *program], environment)
    problem = f"{candidates[0]} belongs to another MPI" if candidates else "there is no mpiexec"
    raise Error(f"mpi4py uses {library}, but {problem}: put that of {library} on the PATH")


def _candidates() -> Iterator[str]:
    """Yield the mpiexec beside the loaded MPI library, then this Python's, then the PATH's."""
    libraries = []
    with suppress(OSError):
        libraries = re.findall(r"(/.*)/lib\w*/libmpi\w*\.so", Path("/proc/self/maps").read_text())
    folders = [*(f"{prefix}/bin" for prefix in (*libraries, sys.prefix)), *os.get_exec_path()]
    return filter(None, (shutil.which("mpiexec", path=folder) for folder in folders))
