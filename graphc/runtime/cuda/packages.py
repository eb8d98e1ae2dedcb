"""Importing PyCUDA and cuda-bindings, if they suit the driver."""

from __future__ import annotations

import importlib
import re
import warnings
from typing import Any

from graphc.runtime.cuda.machine import Mismatch, Release

OLDEST_BINDINGS = Release(12, 8)
# cuda-bindings 13 asks for the newest form of each function. Of those that graphc calls, this
# release of the driver added the last.
OLDEST_DRIVER_FOR_BINDINGS_13 = Release(12, 8)


def pycuda() -> Any:
    """Import `pycuda.driver`."""
    return _imported("pycuda.driver", "PyCUDA")


def bindings(driver: Release) -> Any:
    """Import `cuda.bindings.driver`, and check it against the driver's release."""
    module, release = _imported("cuda.bindings.driver", "cuda-bindings"), bindings_release()
    if release < OLDEST_BINDINGS:
        raise Mismatch(f"cuda-bindings {release} is older than {OLDEST_BINDINGS}")
    if release.major > driver.major and driver < OLDEST_DRIVER_FOR_BINDINGS_13:
        raise Mismatch(f"cuda-bindings {release} is too new for a driver of CUDA {driver}")
    return module


def bindings_release() -> Release:
    major, minor, *_ = re.findall(r"\d+", importlib.import_module("cuda.bindings").__version__)
    return Release(int(major), int(minor))


def _imported(module: str, package: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # PyCUDA's guess at why it fails
            return importlib.import_module(module)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and module.startswith(error.name or ""):
            raise Mismatch(f"{package} is not installed") from None
        is_too_new = "undefined symbol: cu" in str(error)
        problem = "was built for a newer CUDA than the driver's" if is_too_new else "is broken"
        raise Mismatch(f"{package} {problem} ({error})") from None
