"""Putting small, independent parts side by side, so that they share one launch."""

from __future__ import annotations

from dataclasses import dataclass, field

import networkx as nx

from graphc.card import Card
from graphc.kernels.choose import choose_layout
from graphc.kernels.source import Body, arguments_of
from graphc.passes.part import Part

_LOOK_BACK = 8  # launches. Moving a part further would keep its results alive for long.
_MOST_BODIES = 16
_MOST_ARGUMENTS = 256  # of the 512 pointers that a launch can take
_SMALL_TILES = 2  # for each multiprocessor. A larger part gains nothing by sharing a launch.


@dataclass
class _Launch:
    is_small: bool
    bodies: list[Body] = field(default_factory=list)

    def admits(self, body: Body) -> bool:
        return (
            self.is_small
            and self.bodies[0].layout.threads == body.layout.threads
            and len(self.bodies) < _MOST_BODIES
            and len(arguments_of([*self.bodies, body])) <= _MOST_ARGUMENTS
        )


def group_into_launches(parts: nx.DiGraph[Part], card: Card) -> list[list[Body]]:
    launches: list[_Launch] = []
    launch_of: dict[Part, int] = {}
    for part in parts:
        body = Body(part, choose_layout(part, card))
        is_small = body.layout.tiles <= _SMALL_TILES * card.multiprocessors
        ready = max((launch_of[each] + 1 for each in parts.predecessors(part)), default=0)
        candidates = (
            range(max(ready, len(launches) - _LOOK_BACK), len(launches)) if is_small else ()
        )
        number = next((n for n in candidates if launches[n].admits(body)), len(launches))
        if number == len(launches):
            launches.append(_Launch(is_small))
        launches[number].bodies.append(body)
        launch_of[part] = number
    return [launch.bodies for launch in launches]
