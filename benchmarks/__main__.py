"""python -m benchmarks [NAME...] [--other-sizes] [--jobs N] [--json FILE]"""

from __future__ import annotations

import argparse
import dataclasses
import json
import subprocess
import sys
import traceback
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from typing import Any

import graphc
from benchmarks.measure import GPU, Comparison
from benchmarks.running import outcomes
from benchmarks.workloads import WORKLOADS


def commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def figures(results: dict[str, list[Comparison]]) -> dict[str, Any]:
    return {
        "ratios": {name: min(case.ratio for case in cases) for name, cases in results.items()},
        "cases": {name: list(map(dataclasses.asdict, cases)) for name, cases in results.items()},
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument("--other-sizes", action="store_true", help="odd ones among them")
    parser.add_argument("--jobs", type=int, default=1, help="cases that compile at once")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    if strays := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"unknown workload {strays[0]!r}; the choices are {', '.join(WORKLOADS)}")
    try:
        device = graphc.contexts(GPU)[0].model
        versions = {name: metadata.version(name) for name in ("torch", "jax")}
    except (graphc.Error, metadata.PackageNotFoundError) as error:
        parser.error(f"the benchmarks need a GPU, PyTorch and JAX: {error}")
    print(f"{device}; the ratio is the fastest peer's time over ours")
    setting = {"device": device, "commit": commit(), "versions": versions}
    results, failed = defaultdict(list), []
    for name, outcome in outcomes(options.names or WORKLOADS, options.other_sizes, options.jobs):
        if (error := outcome.exception()) is None:
            results[name].append(outcome.result())
        else:  # the other workloads' figures are still worth having
            traceback.print_exception(error)
            failed.append(name)
        if options.json:  # as it grows, so that an interrupted run leaves its figures
            report = setting | figures(results) | {"failed": failed}
            options.json.write_text(json.dumps(report, indent=2) + "\n")
    return 1 if failed else 0


sys.exit(main())
