"""Keeping a GPU's context stack as the caller left it, wherever an interrupt falls."""

from __future__ import annotations

import atexit
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[Any] = []  # each `driver.Current` that this thread is within


entered = _Entered()


def unwind(depth: int) -> None:
    """Pop this thread's contexts, until `depth` are left."""
    stack = entered.stack
    while len(stack) > depth:
        pycuda = stack[-1].pycuda
        del stack[-1]
        pycuda.Context.pop()
    if stack:
        stack[-1].narrow()


atexit.register(unwind, 0)  # `unwind` itself may have been interrupted


def entry_point(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate a function by which users reach the driver, to pop its contexts on an exception.

    An interrupt can fall on the first instruction of `driver.Current.__exit__`, where no `try` of
    its own could catch it. The context is then popped here.
    """

    @functools.wraps(function)
    def unwinding(*arguments: _P.args, **options: _P.kwargs) -> _T:
        depth = len(entered.stack)
        try:
            return function(*arguments, **options)
        except BaseException:
            unwind(depth)
            raise

    return unwinding
