"""From a spec such as "cuda:0" to contexts."""

from __future__ import annotations

import copyreg
import functools
import glob
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from graphc.errors import Error, unknown
from graphc.ir.site import warn
from graphc.runtime import forks
from graphc.runtime.context import Context
from graphc.runtime.cpu import CpuContext
from graphc.runtime.cuda import gpu
from graphc.runtime.cuda.context import CudaContext
from graphc.runtime.emulator import EmulatorContext
from graphc.runtime.interrupts import entry_point
from graphc.runtime.ranks import job

_SPEC = re.compile(r"(cpu|emulator|cuda)(?::(\d+|all|free))?(?:/(\d+))?(?:#(\d+))?")
_EXAMPLES = ("cpu", "emulator", "cuda:0", "cuda:all", "cuda:free", "cpu/2", "cuda:0/2")
_MOST_SHARES = 1024

_Opener = Callable[[], Context]  # a context on a GPU takes memory there, so it is made when needed

_open: dict[str, Context] = {}
_lock = forks.brief_lock()


def contexts(spec: Any = None) -> list[Context]:
    """Return the contexts that a spec names, such as "cuda:0", "cuda:all" or "cpu/2".

    The same spec gives the same contexts. With none, it is a GPU if there is one, or else `cpu`.

    >>> graphc.contexts("cpu/2")
    [cpu/2#0, cpu/2#1]
    """
    if spec is None:
        return [_default()]
    return [open_() for _, open_ in _parse(spec, Counter())]


def one_context(spec: Any) -> Context:
    first, *others = contexts(spec)
    if others:
        raise Error(f"{spec!r} names several contexts, where one is needed")
    return first


def own_context(spec: Any) -> Context:
    """Return this rank's context of a spec. A machine's ranks take them in order, and wrap."""
    if spec is None:
        return _default()
    openers = [open_ for _, open_ in _parse(spec, Counter())]
    return openers[job.seat().local_rank % len(openers)]()


def bind(spec: Any, names: Sequence[str]) -> tuple[list[Context], dict[str, int]]:
    """Return a spec's distinct contexts, and the number of the one for each of a model's names."""
    openers = [(None, _default)] if spec is None else _parse(spec, Counter())
    pairs = [(name, open_()) for name, open_ in openers]
    distinct = list(dict.fromkeys(context for _, context in pairs))
    bound: dict[str, int] = {}
    for name, context in pairs:
        if name is not None and name not in names:
            raise unknown("context name", name, names)
        if name in bound:
            raise Error(f"the name {name!r} is bound to several contexts")
        bound |= {} if name is None else {name: distinct.index(context)}
    spare = [n for n in range(len(distinct)) if n not in bound.values()] or range(len(distinct))
    unbound = [name for name in names if name not in bound]
    return distinct, bound | {name: spare[n % len(spare)] for n, name in enumerate(unbound)}


def has_card() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/dev/dxg"))


def _parse(spec: Any, seen: Counter[str]) -> Iterator[tuple[str | None, _Opener]]:
    """Yield each context's opener, with the model's name for it if the spec gives one."""
    if isinstance(spec, Context):
        yield None, lambda: spec
    elif isinstance(spec, Mapping) and spec:
        for name, each in spec.items():
            yield from ((name, open_) for _, open_ in _parse(each, seen))
    elif isinstance(spec, list | tuple) and spec:
        for each in spec:
            yield from _parse(each, seen)
    elif isinstance(spec, str):
        for item in spec.split(","):
            name, _, text = (part.strip() for part in item.rpartition("="))
            yield from ((name or None, open_) for open_ in _named(text, seen))
    else:
        raise Error(f"expected a context, or a spec such as 'cuda:0', not {spec!r}")


def _named(text: str, seen: Counter[str]) -> Iterator[_Opener]:
    """Yield the openers for one item of a spec. A device `seen` again gives another context."""
    if not (match := _SPEC.fullmatch(text)) or (match[2] and match[1] != "cuda"):
        raise unknown("context", text, _EXAMPLES)
    kind, which, shares = match[1], match[2] or "0", int(match[3] or 1)
    if not 1 <= shares <= _MOST_SHARES:
        raise Error(f"{text}: a device can have from 1 to {_MOST_SHARES} shares")

    def open_(name: str, ordinal: int | None, number: int) -> Context:
        with _using(text):
            context = _shared(name, kind, ordinal, number % shares, shares)
        if which == "free":
            assert isinstance(context, CudaContext)
            context.gpu.lock.add_user(context)
        return context

    with _using(text):
        ordinals = _ordinals(which, seen) if kind == "cuda" else [None]
    for ordinal in ordinals:
        device = kind if ordinal is None else f"cuda:{ordinal}"
        stem = device if shares == 1 else f"{device}/{shares}"
        numbers = [int(match[4])] if match[4] else range(seen[stem], seen[stem] + shares)
        seen[stem] = max(seen[stem], numbers[-1] + 1)
        for number in numbers:
            name = stem if (shares, number) == (1, 0) else f"{stem}#{number}"
            yield functools.partial(open_, name, ordinal, number)


@contextmanager
def _using(text: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{text} cannot be used: {error}") from None


def _ordinals(which: str, seen: Counter[str]) -> Sequence[int | None]:
    if which == "free":
        ordinal = gpu.claim_free(lambda ordinal: not seen[f"free:{ordinal}"])
        seen[f"free:{ordinal}"] += 1
        return [ordinal]
    return range(gpu.count()) if which == "all" else [int(which)]


@entry_point
def _shared(name: str, kind: str, ordinal: int | None, share: int, shares: int) -> Context:
    with _lock:
        if name not in _open and ordinal is not None:
            _open[name] = CudaContext(name, gpu.numbered(ordinal), share, shares)
        elif name not in _open:
            _open[name] = CpuContext(name) if kind == "cpu" else EmulatorContext(name)
        return _open[name]


def _default() -> Context:
    try:
        return own_context("cuda:all")
    except Error as error:
        if has_card():
            warnings.warn(f"graphc is running on the CPU. {error}", RuntimeWarning, stacklevel=2)
    return one_context("cpu")


def _unpickled(name: str) -> Context:
    """Return a pickled context, or else `cpu`, so that a machine without a GPU loses nothing."""
    try:
        return one_context(name)
    except Error as error:
        warn(f"what was pickled on {name} goes to cpu instead. {error}")
        return one_context("cpu")


for _kind in (CpuContext, EmulatorContext, CudaContext):
    copyreg.pickle(_kind, lambda context: (_unpickled, (context.name,)))
