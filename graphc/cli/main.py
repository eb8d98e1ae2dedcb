"""The entry point: parses the arguments, runs a command, and prints its result or error."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import graphc
from graphc.cli import devices, exporting, launch, plans, running, seeing, training
from graphc.training.display import inert
from graphc.training.metrics import as_json

# Each has `add_to(subparsers)`.
COMMANDS: list[Any] = [
    training.train,
    running.run,
    training.plot,
    plans.explain,
    seeing.draw,
    seeing.profile,
    plans.emit,
    plans.tune,
    exporting.export,
    devices.devices,
    devices.install,
    launch,
]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="graphc", description="A graph compiler for neural nets.")
    parser.add_argument("--version", action="version", version=f"graphc {graphc.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        command.add_to(subparsers)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    function, wants_json = options.pop("function"), options.pop("json")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a name's letters
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(inert(message), file=sys.stderr)
            result = function(**options)
        if result is not None:
            print(as_json(result.data) if wants_json else inert(result.text), flush=True)
    except graphc.Error as error:
        print(f"graphc: {inert(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Or the exit would flush again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
