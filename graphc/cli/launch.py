"""`graphc launch`."""

from __future__ import annotations

import argparse
import os
import shutil
from collections.abc import Sequence
from typing import Any, NoReturn

from graphc.errors import Error
from graphc.processes.mpiexec import mpiexec, python
from graphc.runtime.ranks.job import DEFAULT_TIMEOUT, TIMEOUT_VARIABLE


def add_to(subparsers: Any) -> None:
    parser = subparsers.add_parser("launch", help=launch.__doc__, description=launch.__doc__)
    parser.set_defaults(function=launch, json=False)
    parser.add_argument("-n", type=int, required=True, metavar="N", help="the number of processes")
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"that a rank waits for the others (default: ${TIMEOUT_VARIABLE}, or"
        f" {DEFAULT_TIMEOUT:g})",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module")
    parser.add_argument("script", metavar="SCRIPT", help="a Python file, `graphc`, or a command")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")


def launch(
    n: int, timeout: float | None, is_module: bool, script: str, arguments: Sequence[str]
) -> NoReturn:
    """Run a script as N cooperating processes."""
    if is_module or script == "graphc":
        program = python("-m", script)
    elif not script.endswith(".py") and shutil.which(script):
        program = [script]
    elif os.path.isfile(script):
        program = python(script)
    else:
        raise Error(f"cannot run {script}: there is no such file")
    command = mpiexec([*program, *arguments], n, timeout)
    # Becoming mpiexec leaves nothing between it and the user's signals.
    os.execve(command.arguments[0], command.arguments, command.environment)
