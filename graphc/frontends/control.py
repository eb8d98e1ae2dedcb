"""`while_loop` and `cond` as declared nodes, which like a scan hold a mapping of further nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from graphc.control.branches import cond
from graphc.control.while_loop import while_loop
from graphc.errors import Error, unknown
from graphc.frontends.declarations import SETTING_KEYS, source_of
from graphc.frontends.scans import Body, Find, ScanDeclaration, found_in, mapping_at, value_of
from graphc.ops.core import Builder, Value


@dataclass(frozen=True)
class WhileDeclaration:
    """A declared while loop. `goes_on` is the carry that must hold before each step."""

    steps: ScanDeclaration
    goes_on: str
    max_steps: Any

    @staticmethod
    def of(options: Mapping[str, Any]) -> WhileDeclaration:
        _check_keys(options, "carry", "nodes", "next", "while", "max_steps")
        steps = ScanDeclaration.of({key: options.get(key) for key in ("carry", "nodes", "next")})
        if not isinstance(goes_on := options.get("while"), str):
            raise Error("`while` must name the carry that says whether the loop goes on")
        if goes_on not in steps.carry:
            raise unknown("carry", goes_on, steps.carry)
        return WhileDeclaration(steps, goes_on, options.get("max_steps"))

    @property
    def nodes(self) -> Mapping[str, Any]:
        return self.steps.nodes

    def outside_names(self, in_body: Iterator[str]) -> Iterator[str]:
        return self.steps.outside_names(in_body)

    def build(self, graph: Builder, find: Find, body: Body) -> dict[str, Value]:
        last: dict[str, Value] = while_loop(
            lambda carry: carry[self.goes_on],
            lambda carry: found_in(body(carry), self.steps.next),
            {name: value_of(graph, find(x)) for name, x in self.steps.carry.items()},
            max_steps=self.max_steps,
        )
        return last


@dataclass(frozen=True)
class CondDeclaration:
    """A declared `cond`. Each side names its results, and runs those `nodes` that they need."""

    predicate: Any
    nodes: Mapping[str, Any]
    sides: tuple[Mapping[str, Any], ...]

    @staticmethod
    def of(options: Mapping[str, Any]) -> CondDeclaration:
        _check_keys(options, "predicate", "nodes", "if_true", "if_false")
        if options.get("predicate") is None:
            raise Error("a cond needs a `predicate`")
        nodes, *sides = (mapping_at(options, key) for key in ("nodes", "if_true", "if_false"))
        if not sides[0] or sides[0].keys() != sides[1].keys():
            raise Error("`if_true` and `if_false` must name the same results")
        return CondDeclaration(options["predicate"], nodes, tuple(sides))

    def outside_names(self, in_body: Iterator[str]) -> Iterator[str]:
        yield from [self.predicate] if isinstance(self.predicate, str) else []
        for name in (*in_body, *(x for side in self.sides for x in side.values())):
            if isinstance(name, str) and not source_of(name, self.nodes):
                yield name

    def build(self, graph: Builder, find: Find, body: Body) -> dict[str, Value]:
        built = functools.cache(lambda: body({}))

        def side(results: Mapping[str, Any]) -> Callable[[], Any]:
            return lambda: found_in(built(), results)

        chosen: dict[str, Value] = cond(
            value_of(graph, find(self.predicate)), *map(side, self.sides)
        )
        return chosen


NESTING: dict[str, type[ScanDeclaration | WhileDeclaration | CondDeclaration]] = {
    "scan": ScanDeclaration,
    "while_loop": WhileDeclaration,
    "cond": CondDeclaration,
}


def _check_keys(options: Mapping[str, Any], *keys: str) -> None:
    for key in options:
        if key not in (*keys, *SETTING_KEYS):
            raise unknown("key", key, (*keys, *SETTING_KEYS))
