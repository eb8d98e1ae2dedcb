"""From a spec such as "cuda:0" to contexts."""

from __future__ import annotations

import glob
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any

from graphc.errors import Error, unknown
from graphc.runtime.context import Context
from graphc.runtime.cpu import CpuContext
from graphc.runtime.emulator import EmulatorContext

_open: dict[str, Context] = {}
_lock = threading.Lock()


def contexts(spec: Any = None) -> list[Context]:
    """The contexts that a spec names. The same spec gives the same contexts."""
    if spec is None:
        return [_default()]
    if isinstance(spec, Context):
        return [spec]
    if isinstance(spec, list | tuple) and spec:
        return [context for each in spec for context in contexts(each)]
    if not isinstance(spec, str):
        raise Error(f"expected a context, or a spec such as 'cuda:0', not {spec!r}")
    return [_named(name.strip()) for name in spec.split(",")]


def one_context(spec: Any) -> Context:
    first, *others = contexts(spec)
    if others:
        raise Error(f"{spec!r} names several contexts, and a program runs on one")
    return first


def _named(name: str) -> Context:
    if name == "cpu":
        return _shared(name, CpuContext)
    if name == "emulator":
        return _shared(name, EmulatorContext)
    if match := re.fullmatch(r"cuda(?::(\d+))?", name):
        from graphc.runtime.cuda.context import CudaContext

        ordinal = int(match[1] or 0)
        return _shared(f"cuda:{ordinal}", lambda name: CudaContext(name, ordinal))
    raise unknown("context", name, ["cpu", "emulator", "cuda:0"])


def _shared(name: str, make: Callable[[str], Context]) -> Context:
    with _lock:
        if name not in _open:
            _open[name] = make(name)
        return _open[name]


def has_card() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/dev/dxg"))


def _default() -> Context:
    try:
        return _named("cuda:0")
    except Error as error:
        if has_card():
            warnings.warn(f"graphc is running on the CPU. {error}", RuntimeWarning, stacklevel=2)
    return _named("cpu")
