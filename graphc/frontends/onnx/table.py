"""The table of translations: for each ONNX op, a function that builds it from our ops.

A node's inputs are the function's positional arguments, with None for those left out, and its
attributes are the keyword arguments. So a parameter such as `axes` serves both the opsets that make
it an attribute and those that make it an input. A function that takes `node` is given a `OnnxNode`.
One that returns NotImplemented leaves the node to the body that the standard defines it by.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from graphc.errors import unknown
from graphc.ops.core import Builder

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")

Subgraph: TypeAlias = Callable[..., list[Any]]  # a graph attribute, from its inputs to its outputs

TRANSLATIONS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class OnnxNode:
    graph: Builder
    opset: int
    outputs: tuple[str, ...]  # their names, which are empty for those left out

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])


def translates(*op_types: str) -> Callable[[_F], _F]:
    def enter(function: _F) -> _F:
        TRANSLATIONS.update(dict.fromkeys(op_types, function))
        return function

    return enter


def choice(what: str, name: str, choices: Mapping[str, _T]) -> _T:
    if name not in choices:
        raise unknown(what, name, choices)
    return choices[name]
