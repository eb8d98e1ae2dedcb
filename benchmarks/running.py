"""Running the workloads' cases, several at once if asked."""

from __future__ import annotations

import pkgutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path

from benchmarks.measure import Comparison
from benchmarks.turns import sharing
from benchmarks.workloads import WORKLOADS, Case


def run(name: str, sizes: Case, lock: Path) -> Comparison:
    """Measure one case. It has a process of its own, so that no peer's settings outlast it."""
    with sharing(lock):
        case = pkgutil.resolve_name(f"benchmarks.{WORKLOADS[name].function}")(*sizes)
    times = f"{case.ours * 1e6:12.2f} us {case.peers[case.fastest_peer] * 1e6:12.2f} us"
    print(f"{name:20} {case.case:36} {case.ratio:5.2f}x {times}  {case.fastest_peer}", flush=True)
    return case


def outcomes(
    names: Iterable[str], other_sizes: bool, jobs: int
) -> Iterator[tuple[str, Future[Comparison]]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(jobs, max_tasks_per_child=1) as pool,
    ):
        yield from [
            (name, pool.submit(run, name, sizes, Path(folder, "lock")))
            for name in names
            for sizes in (WORKLOADS[name].other_cases if other_sizes else WORKLOADS[name].cases)
        ]
