"""The decorators of every function that adds nodes to a graph."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeAlias, TypeVar

from graphc.errors import Error
from graphc.ir.arguments import SYMPTOMS, wrong_argument
from graphc.ir.site import Site, user_line
from graphc.ops.core import Builder, Value
from graphc.ops.vocabulary import VOCABULARY
from graphc.spellings import keyword_hint

_P = ParamSpec("_P")
_R = TypeVar("_R")

Operand: TypeAlias = Any  # of a keyword argument that is a value, which a model file can name


def operation(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Enter `function` in the vocabulary, and tie its nodes and errors to the caller's line."""
    VOCABULARY[function.__name__] = wrapped = located(function)
    return wrapped


def operation_named(name: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Return `operation` under another name, for a function that another one makes."""

    def publish(function: Callable[_P, _R]) -> Callable[_P, _R]:
        function.__name__ = function.__qualname__ = name
        return operation(function)

    return publish


def located(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Tie the nodes and errors of `function` to the caller's line. The outermost call wins."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        operands = values_in([*args, *kwargs.values()])
        graph = operands[0].graph if operands else next(iter(args), None)
        if isinstance(graph, Builder) and graph.site is not None:
            return function(*args, **kwargs)
        site = Site(function.__name__, user_line())
        if not isinstance(graph, Builder):
            raise site.error("needs a value of a graph; g.constant(...) makes one from an array")
        with graph.building(site, operands):
            if any(operand.graph is not graph for operand in operands):
                raise Error("the operands belong to different graphs")
            try:
                result = function(*args, **kwargs)
            except SYMPTOMS as symptom:
                if hint := keyword_hint(kwargs, inspect.signature(function).parameters):
                    raise TypeError(f"{symptom}: {hint}") from None
                if problem := wrong_argument(function, args, kwargs):
                    raise Error(problem) from None
                raise
        graph.note_layer(kwargs.get("name") or site.name, result)
        return result

    return call


def values_in(arguments: Iterable[Any]) -> list[Value]:
    """Return the values among `arguments`, and in those that are lists or tuples."""
    return [
        item
        for argument in arguments
        for item in (argument if isinstance(argument, list | tuple) else (argument,))
        if isinstance(item, Value)
    ]
