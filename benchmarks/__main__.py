"""python -m benchmarks [NAME...] [--json FILE]"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import subprocess
import sys
import traceback
from importlib import metadata
from pathlib import Path

import graphc
from benchmarks.measure import GPU, Comparison

# A workload's module is imported only when it runs, since most import a peer.
WORKLOADS = {
    "mlp": "mlp.mlp",
    "linreg": "loops.linreg",
    "rbm": "rbm.rbm",
    "reservoir": "loops.reservoir",
    "lstm": "loops.lstm",
    "embedding": "embedding.embedding",
    "matmul_f32_large": "matmul.float32_large",
    "matmul_f32_small": "matmul.float32_small",
    "matmul_bf16": "matmul.bfloat16",
    "matmul_tf32": "matmul.tf32",
    "matmul_f64": "matmul.float64",
    "rows": "rows.rows",
    "attention": "attention.forward",
    "attention_train": "attention.training",
    "gpt2": "gpt2.gpt2",
    "resnet50": "resnet.batched",
    "resnet50_single": "resnet.single",
    "minilm": "minilm.minilm",
    "compile": "first_call.first_call",
    "two_contexts": "scaling.two_contexts",
    "data_parallel": "scaling.data_parallel",
}


def run(name: str) -> list[Comparison]:
    module, function = WORKLOADS[name].split(".")
    cases = []
    for case in getattr(importlib.import_module(f"benchmarks.{module}"), function)():
        cases.append(case)
        times = f"{case.ours * 1e6:12.2f} us {case.peers[case.fastest_peer] * 1e6:12.2f} us"
        print(
            f"{name:17} {case.case:26} {case.ratio:5.2f}x {times}  {case.fastest_peer}", flush=True
        )
    graphc.contexts(GPU)[0].close()
    return cases


def commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORKLOADS))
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
    results, failed = {}, []
    for name in options.names or WORKLOADS:
        try:
            results[name] = run(name)
        except Exception:  # the other workloads' figures are still worth having
            traceback.print_exc()
            failed.append(name)
    report = {
        "device": device,
        "commit": commit(),
        "versions": versions,
        "ratios": {name: min(case.ratio for case in cases) for name, cases in results.items()},
        "cases": {name: list(map(dataclasses.asdict, cases)) for name, cases in results.items()},
        "failed": failed,
    }
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    return 1 if failed else 0


sys.exit(main())
