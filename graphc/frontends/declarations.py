"""Declared nodes: the form that networkx graphs and model files are both read into."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import graphc.nn  # noqa: F401 (its layers enter the vocabulary)
from graphc.errors import Error, unknown
from graphc.frontends.document import shown
from graphc.ir.site import Site
from graphc.ops.vocabulary import VOCABULARY

SETTING_KEYS = ("context", "recompute")  # any node has these, and they are no arguments of its op
TAKES_GRAPH = ("graph", "self")
_PLAIN_TYPES: dict[str, tuple[Any, str]] = {
    "bool": (bool, "true or false"),
    "int": (Integral, "a whole number"),
    "float": (Real, "a number"),
    "str": (str, "a name"),
}


@dataclass(frozen=True)
class Declaration:
    name: str
    place: str
    op: Any
    operands: Sequence[Any]  # a string names a node; anything else is a constant
    options: Mapping[str, Any]
    body: NestedNodes | None = None  # of a block or a scan, once it is expanded

    @property
    def site(self) -> Site:
        return Site(self.op if isinstance(self.op, str) else "no op", self.place, self.name)

    @property
    def keyword_operands(self) -> dict[str, str]:
        """The options whose value names another node, such as an LSTM's `lengths`."""
        if self.body or not isinstance(self.op, str) or self.op not in VOCABULARY:
            return {}
        annotations = inspect.unwrap(VOCABULARY[self.op]).__annotations__
        named = ((key, name) for key, name in self.options.items() if isinstance(name, str))
        return {key: name for key, name in named if annotations.get(key) == "Operand"}


@dataclass(frozen=True)
class NestedNodes:
    """The nodes nested in a scan or a block, and a block's names for operands and results."""

    nodes: Sequence[Declaration]
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    loose_ends: Container[str] = ()  # the nodes that are neither a result nor under an `in`


def declarations_in(nodes: Mapping[str, Any], place: str) -> Iterator[Declaration]:
    """Yield a declaration for each named node, with its own line if it came from a file."""
    for name, node in nodes.items():
        own_place = getattr(nodes, "places", {}).get(name, place)
        if not isinstance(node := {} if node is None else node, Mapping):
            raise Error(f"{own_place}: {name}: expected keys and values, not {shown(node)}")
        options = dict(node)
        op, operands = options.pop("op", None), as_list(options.pop("in", []))
        yield Declaration(str(name), own_place, op, operands, options)


def as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def as_flag(given: Any, key: str) -> bool:
    if not isinstance(given, bool):
        raise Error(f"{key} must be true or false, not {shown(given)}")
    return given


def source_of(name: str, nodes: Container[str]) -> str | None:
    """Return the node that defines `name`, such as `layer` for `layer.weight`, or None."""
    while name and name not in nodes:
        name = name.rpartition(".")[0]
    return name or None


def check_keys(
    function: Callable[..., Any], options: Mapping[str, Any], also: Sequence[str] = ()
) -> None:
    """Refuse keys that `function` does not take, and plain values of the wrong type."""
    parameters = inspect.signature(function).parameters
    known = [name for name in parameters if name not in TAKES_GRAPH]
    for key, option in options.items():
        if key not in (*known, *also):
            raise unknown("key", key, [*known, *also])
        kind, wanted = _PLAIN_TYPES.get(
            parameters[key].annotation if key in known else "", (object, "")
        )
        if not isinstance(option, kind):
            raise Error(f"{key} must be {wanted}, not {shown(option)}")
