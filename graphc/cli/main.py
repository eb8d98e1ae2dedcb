"""Arguments, and how results and errors reach the terminal."""

from __future__ import annotations

import argparse
import io
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import graphc
from graphc.cli import commands, devices
from graphc.ops.linalg import PRECISIONS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="graphc", description="A graph compiler for neural nets.")
    parser.add_argument("--version", action="version", version=f"graphc {graphc.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[..., commands.Result], has_model: bool = True) -> Any:
        sub = subparsers.add_parser(
            function.__name__, help=function.__doc__, description=function.__doc__
        )
        sub.set_defaults(function=function)
        if has_model:
            sub.add_argument("model", metavar="MODEL", help="a model file, in YAML or JSON")
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        return sub

    train, run = command(commands.train), command(commands.run)
    explain, emit = command(commands.explain), command(commands.emit)
    tune = command(commands.tune)
    command(devices.devices, has_model=False)
    for sub in (train, run, explain, emit, tune):
        sub.add_argument("--precision", choices=PRECISIONS, help="of matrix products")
    for sub in (train, run, explain, tune):
        sub.add_argument(
            "--on", metavar="SPEC", help="such as cpu, cuda:0, cuda:all or left=cuda:0,right=cpu"
        )
        sub.add_argument("--parallel", choices=["data"], help="share each batch among the contexts")
    for sub in (explain, emit, tune):
        sub.add_argument(
            "--size",
            action="append",
            default=[],
            metavar="NAME=N",
            help="a named size, such as batch=64",
        )
        sub.add_argument(
            "--inference", action="store_true", help="the outputs, not the training step"
        )
    train.add_argument("--data", metavar="F", help="an .npz or .npy file, in place of the model's")
    train.add_argument("--epochs", type=int, metavar="N")
    train.add_argument("--out", metavar="W", help="keep the weights in this safetensors file")
    train.add_argument("--resume", action="store_true", help="carry on from --out, if it exists")
    run.add_argument("--data", metavar="F", required=True, help="an .npz or .npy file")
    run.add_argument(
        "--weights", metavar="W", help="a safetensors file; by default, the initial ones"
    )
    run.add_argument("--out", metavar="F", help="write the outputs to this .npz or .npy file")
    emit.add_argument("--out", metavar="DIR", required=True)
    emit.add_argument("--arch", default="sm_90a", help="the GPU to plan for (default: sm_90a)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    function, wants_json = options.pop("function"), options.pop("json")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a name's letters
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            result = function(**options)
        print(json.dumps(_plain(result.data)) if wants_json else result.text, flush=True)
    except graphc.Error as error:
        print(f"graphc: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Or the exit would flush again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _plain(data: Any) -> Any:
    """JSON has no arrays of ours, and no NaN or infinity: those become null."""
    if isinstance(data, dict):
        return {key: _plain(item) for key, item in data.items()}
    data = data.tolist() if hasattr(data, "tolist") else data
    if isinstance(data, list):
        return [_plain(item) for item in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
