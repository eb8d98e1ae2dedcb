"""A scan as a declared node, whose body is a mapping of further nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphc.errors import Error, unknown
from graphc.frontends.declarations import SETTING_KEYS, as_flag, as_list, source_of
from graphc.frontends.document import shown
from graphc.ir.host import as_numbers
from graphc.ops.core import Builder, Value
from graphc.ops.scan import scan

Find: TypeAlias = Callable[[Any], Any]  # gives the value of a name, and anything else as it is
Body: TypeAlias = Callable[[dict[str, Value]], Find]  # builds the nested nodes from some values

_KEYS = ("carry", "xs", "nodes", "next", "ys", "length", "reverse", "axis", *SETTING_KEYS)


@dataclass(frozen=True)
class ScanDeclaration:
    """A declared scan. In `carry`, `xs` and `next`, strings name nodes and the rest is constant."""

    carry: Mapping[str, Any]
    xs: Mapping[str, Any]
    nodes: Mapping[str, Any]
    next: Mapping[str, Any]
    ys: Sequence[str]
    length: Any
    reverse: bool
    axis: Any

    @staticmethod
    def of(options: Mapping[str, Any]) -> ScanDeclaration:
        for key in options:
            if key not in _KEYS:
                raise unknown("key", key, _KEYS)
        carry, xs, nodes, nexts = (
            mapping_at(options, key) for key in ("carry", "xs", "nodes", "next")
        )
        for name in nexts:
            if name not in carry:
                raise unknown("carry", name, carry)
        for name in carry:
            if name not in nexts:
                raise Error(f"`next` gives no new value for the carry {name!r}")
        ys = list(map(str, as_list(options.get("ys") or [])))
        for names in ([*carry, *xs, *nodes], ys):
            if twice := [name for name, count in Counter(names).items() if count > 1]:
                raise Error(f"the name {twice[0]!r} is given twice")
        if clash := next((name for name in ys if name in carry), None):
            raise Error(
                f"{clash!r} would name both the last carry and a y: emit an `identity` of it"
            )
        reverse = as_flag(options.get("reverse", False), "reverse")
        length, axis = options.get("length"), options.get("axis", 0)
        return ScanDeclaration(carry, xs, nodes, nexts, ys, length, reverse, axis)

    def outside_names(self, in_body: Iterator[str]) -> Iterator[str]:
        """Yield the names that the scan needs from outside, given all that its nodes mention."""
        yield from (x for x in (*self.carry.values(), *self.xs.values()) if isinstance(x, str))
        own = {*self.carry, *self.xs, *self.nodes}
        for name in (*in_body, *self.next.values(), *self.ys):
            if isinstance(name, str) and not source_of(name, own):
                yield name

    def build(self, graph: Builder, find: Find, body: Body) -> dict[str, Value]:
        def step(carry: dict[str, Value], x: dict[str, Value]) -> tuple[Any, Any]:
            inside = body(carry | x)
            return found_in(inside, self.next), {name: inside(name) for name in self.ys}

        init, xs = (
            {name: value_of(graph, find(x)) for name, x in each.items()}
            for each in (self.carry, self.xs)
        )
        if not init and not xs:
            raise Error("a scan needs a `carry` or `xs`")
        last, ys = scan(step, init, xs, length=self.length, reverse=self.reverse, axis=self.axis)
        return {**last, **ys}


def value_of(graph: Builder, found: Any) -> Value:
    return found if isinstance(found, Value) else graph.constant(found)


def found_in(find: Find, operands: Mapping[str, Any]) -> dict[str, Any]:
    """Look up each operand. A list is one array, and no structure."""
    found = {name: find(operand) for name, operand in operands.items()}
    return found | {name: as_numbers(x) for name, x in found.items() if isinstance(x, list)}


def mapping_at(options: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(found := options.get(key) or {}, Mapping):
        raise Error(f"{key} must have names and values, not {shown(found)}")
    return found
