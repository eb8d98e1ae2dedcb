"""Naming the argument whose Python type has made a call fail.

Annotations are consulted only after a failure. So a call costs nothing more, and whatever works
in spite of them goes on working.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from graphc.errors import Error
from graphc.ir.site import user_line

_P = ParamSpec("_P")
_R = TypeVar("_R")

SYMPTOMS = (TypeError, AttributeError, ValueError, KeyError)
_STAND_INS: dict[Any, Any] = {bool: (Integral, np.bool_), int: Integral, float: Real}


def typed(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a public function name an argument of the wrong type, as `operation` does for ops."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except SYMPTOMS as symptom:
            if problem := wrong_argument(function, args, kwargs):
                name = function.__qualname__.removesuffix(".__init__")
                raise Error(f"{user_line()}: {name}: {problem}") from symptom
            raise

    return call


def wrong_argument(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str | None:
    """Say what is wrong with the first argument that is not of its annotated type, if any."""
    function = inspect.unwrap(function)
    with suppress(TypeError):  # Python says well enough which argument is missing or unknown
        call = inspect.signature(function).bind(*args, **kwargs)
        for name, hint in _hints(function):
            given = call.arguments.get(name)
            if name in call.arguments and not _fits(given, hint):
                return f"{name} must be {_wanted(hint)}, not {_found(given)}"
    return None


def _hints(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    for name, parameter in inspect.signature(function).parameters.items():
        is_single = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_single and parameter.annotation is not parameter.empty:
            alone = SimpleNamespace(__annotations__={name: parameter.annotation})
            with suppress(NameError):  # it is imported for type checkers alone
                yield name, typing.get_type_hints(alone, function.__globals__)[name]


def _fits(given: Any, hint: Any) -> bool:
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (UnionType, typing.Union):
        return any(_fits(given, part) for part in parts)
    if kind is Any or not isinstance(kind, type):
        return True
    if not isinstance(given, _STAND_INS.get(kind, kind)):
        return False
    if kind is Mapping:
        return all(_fits(key, parts[0]) and _fits(x, parts[1]) for key, x in given.items())
    is_listed = isinstance(given, list | tuple | bytes) and len(parts) == 1
    return not is_listed or all(_fits(item, parts[0]) for item in given)


def _wanted(hint: Any) -> str:
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (UnionType, typing.Union):
        return " or ".join(map(_wanted, parts))
    name = "None" if kind is NoneType else getattr(kind, "__name__", "...")
    return f"{name}[{', '.join(map(_wanted, parts))}]" if parts else name


def _found(given: Any) -> str:
    name = "None" if given is None else type(given).__name__
    if not isinstance(given, Mapping | list | tuple) or not given:
        return name
    items = given.values() if isinstance(given, Mapping) else given
    return f"{name} of {' and '.join(dict.fromkeys(type(item).__name__ for item in items))}"
