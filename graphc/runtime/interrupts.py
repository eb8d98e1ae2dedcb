"""Keeping a GPU's context stack as the caller left it, wherever an interrupt falls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from graphc.runtime.cuda import driver

_P = ParamSpec("_P")
_T = TypeVar("_T")


def entry_point(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate a function by which users reach the driver, to pop its contexts on an exception.

    An interrupt can fall on the first instruction of `driver.Current.__exit__`, where no `try` of
    its own could catch it. The context is then popped here.
    """

    @functools.wraps(function)
    def unwinding(*arguments: _P.args, **options: _P.kwargs) -> _T:
        depth = len(driver.entered.stack)
        try:
            return function(*arguments, **options)
        except BaseException:
            driver.unwind(depth)
            raise

    return unwinding
