"""Finding the C++ compiler, and running any compiler."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
from pathlib import Path

from graphc.errors import Error
from graphc.runtime import cache


def host_compiler() -> str:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise Error(f"the C++ compiler {names[0]} was not found: install g++, or set CXX to another")


def version(compiler: str) -> str:
    return answer(compiler, "--version")


@functools.cache
def answer(compiler: str, flag: str) -> str:
    """Return what a flag prints, cached by the file's identity so a warm start runs nothing."""
    stat = os.stat(compiler)
    identity = [os.path.realpath(compiler), str(stat.st_size), str(stat.st_mtime_ns)]
    return cache.remember([flag, *identity], lambda: run(compiler, flag).encode()).decode()


def run(compiler: str, *arguments: str | Path) -> str:
    """Run a compiler, and return all that it prints."""
    try:
        done = subprocess.run([compiler, *arguments], capture_output=True, errors="replace")
    except OSError as error:
        raise Error(f"{compiler} cannot be run: {error}") from None
    if done.returncode:
        raise Error(f"{compiler} failed:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr
