"""`graphc.spawn`: running a function in several processes, as the ranks of an SPMD job."""

from __future__ import annotations

import copyreg
import io
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from graphc.errors import Error
from graphc.processes.mpiexec import MpiCommand, mpiexec, python
from graphc.runtime.array import Array
from graphc.runtime.context import Closing, Context
from graphc.runtime.ranks import group, job
from graphc.runtime.ranks.tripwire import Tripwire

_T = TypeVar("_T")
_SERVE = "from graphc.processes.spawn import serve; serve()"
# Ours, and what Open MPI says of a rank that a signal has ended.
_VERDICT = re.compile(r"graphc: (.+)|process (rank \d+ .* exited on signal .+)")


def spawn(function: Callable[[], _T], n: int, *, timeout: float | None = None) -> list[_T]:
    """Call `function` in each of `n` new processes, and return their results in order of rank.

    It may be a lambda or a closure. `Array`s in a result come as NumPy arrays. If a rank fails, or
    waits `timeout` seconds for the others, all are ended, and an `Error` names it.
    """
    if not callable(function):
        raise Error(f"spawn needs a function, not {function!r}")
    with tempfile.TemporaryDirectory(prefix="graphc-") as name:
        folder = Path(name)
        command = mpiexec(python(str(folder / "serve.py"), name), n, timeout)
        (folder / "serve.py").write_text(_SERVE)
        (folder / "function").write_bytes(_pickled(function, "the function", _refuse_models))
        (folder / "setting").write_bytes(pickle.dumps((sys.path, sys.argv)))
        _run(command)
        results = [folder / f"result-{rank}" for rank in range(n)]
        if missing := [rank for rank, path in enumerate(results) if not path.exists()]:
            raise Error(f"rank {missing[0]} exited before its function had returned")
        return [pickle.loads(path.read_bytes()) for path in results]


def serve() -> None:
    """Run the pickled function in one spawned rank, and write its result for the parent."""
    folder, ranks = Path(sys.argv[1]), group.current()
    sys.path[:], sys.argv[:] = pickle.loads((folder / "setting").read_bytes())
    kinds: list[type] = [Array, *Array.__subclasses__()]
    for kind in kinds:
        copyreg.pickle(kind, _as_numpy)
    try:
        result = _pickled(pickle.loads((folder / "function").read_bytes())(), "the result")
    except Exception as error:
        if ranks.size == 1:  # which has nothing else to name it
            job.report(group.raised(0, error))
        raise
    (folder / f"result-{ranks.rank}").write_bytes(result)


def _as_numpy(array: Any) -> Any:
    return np.asarray, (array.numpy(),)


def _refuse_models(thing: object) -> None:
    if isinstance(thing, Closing) and not isinstance(thing, Context):
        raise pickle.PicklingError(
            "graphs and programs must be made inside the function, or the ranks would train copies"
            " and leave this one as it is"
        )


def _pickled(value: Any, what: str, check: Callable[[object], None] | None = None) -> bytes:
    class Pickler(job.distributed("cloudpickle").Pickler):  # type: ignore[misc]
        def persistent_id(self, thing: object) -> None:  # which sees every object
            if check is not None:
                check(thing)

    try:
        Pickler(file := io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise Error(f"{what} cannot be sent to another process: {error}") from None
    return file.getvalue()


def _run(command: MpiCommand) -> None:
    """Run the job, passing on its standard error. If it fails, raise the first cause reported."""
    verdict = None
    with (
        subprocess.Popen(
            command.arguments,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process,
        Tripwire.leash(process.pid),
    ):
        try:
            for line in process.stderr or ():
                sys.stderr.write(line)
                verdict = verdict or _VERDICT.search(line)
            status = process.wait()
        finally:
            process.terminate()
    if status:
        raise Error(verdict[1] or verdict[2] if verdict else f"the job ended with status {status}")
