"""The entry point of each rank of `graphc launch` or `graphc.spawn`.

It joins the others before the script begins, so that a rank which fails at any point is named.
"""

from __future__ import annotations

import os
import runpy
import sys

from graphc.errors import Error
from graphc.runtime.ranks import group, job


def main() -> None:
    try:
        ranks = group.current()
    except Error as error:
        job.report(str(error))
        sys.exit(2)
    try:
        _run(*sys.argv[1:])
    except SystemExit as exit_:
        if exit_.code in (None, 0) or ranks.size == 1:
            raise
        if isinstance(exit_.code, int):
            ranks.end_job(f"rank {ranks.rank} exited with status {exit_.code}", exit_.code)
        ranks.end_job(f"rank {ranks.rank} exited: {exit_.code}")


def _run(script: str, *arguments: str) -> None:
    """Run a script, or `-m` and a module, as Python itself would."""
    if script == "-m":
        sys.argv[:], sys.path[0] = arguments, os.getcwd()
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:], sys.path[0] = (script, *arguments), os.path.dirname(os.path.realpath(script))
        runpy.run_path(script, run_name="__main__")
