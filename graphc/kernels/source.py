"""A kernel's source: a `__device__` body for each part, and a `__global__` that deals out tiles."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from graphc.kernels import spelling, templates
from graphc.kernels.buffers import Buffers
from graphc.kernels.layout import Layout
from graphc.kernels.writer import index_type
from graphc.passes.part import Part


@dataclass(frozen=True)
class Body:
    part: Part
    layout: Layout

    @property
    def labels(self) -> list[str]:
        dag = self.part.dag
        return list(dict.fromkeys(dag[node].site.label for node in self.part.group.members))


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    description: str
    is_written: bool


def arguments_of(bodies: Sequence[Body]) -> list[int]:
    """The nodes whose buffers a kernel takes, in order. What is updated in place comes once."""
    nodes = (node for body in bodies for node in _buffer_nodes(body.part))
    return list(dict.fromkeys(nodes))


def structure_of(bodies: Sequence[Body]) -> Hashable:
    """Equal for kernels that one source can serve."""
    slots = {node: slot for slot, node in enumerate(arguments_of(bodies))}
    return tuple(
        (body.part.structure, body.layout, tuple(slots[node] for node in _buffer_nodes(body.part)))
        for body in bodies
    )


def _buffer_nodes(part: Part) -> list[int]:
    return [*part.reads, *(node for node in part.writes if node not in part.overwrites)]


class KernelCode:
    """One `__global__` function, which every kernel of the same structure launches."""

    def __init__(self, bodies: Sequence[Body], number: int) -> None:
        self._bodies, self._number = bodies, number
        labels = dict.fromkeys(label for body in bodies for label in body.labels)
        self.name = f"{spelling.identifier(' '.join(itertools.islice(labels, 3)))}_k{number}"
        self.argument_count = len(arguments_of(bodies))
        self.blocks = sum(body.layout.tiles for body in bodies)
        self.threads = bodies[0].layout.threads
        wishes = (body.layout.resident_blocks for body in bodies)
        self.resident_blocks = min(filter(None, wishes), default=None)
        self.shared_bytes = max(body.layout.shared_bytes for body in bodies)
        headers = (header for body in bodies for header in body.layout.headers)
        self.headers = list(dict.fromkeys(["graphc.cuh", *headers]))
        # Only a body that has the launch to itself has these. Its reads are the first arguments.
        self.cluster, self.tensor_maps = bodies[0].layout.cluster, bodies[0].layout.tensor_maps
        self.is_persistent = bodies[0].layout.is_persistent
        self.is_grid_wide = bodies[0].layout.is_grid_wide

    @cached_property
    def source(self) -> str:
        parameters = self._parameters()
        ends = itertools.accumulate(body.layout.tiles for body in self._bodies)
        bodies = [
            self._describe(body, number, parameters)
            | {"start": end - body.layout.tiles, "end": end}
            for number, (body, end) in enumerate(zip(self._bodies, ends, strict=True))
        ]
        return templates.render(
            "kernel.cu.j2", kernel=self, parameters=list(parameters.values()), bodies=bodies
        )

    @property
    def has_user_code(self) -> bool:
        return any(body.layout.has_user_code(body.part) for body in self._bodies)

    @property
    def effort(self) -> int:
        """A guess at the time that it takes to compile, in no unit."""
        return len(self.source) * max(body.layout.expansion for body in self._bodies)

    def _parameters(self) -> dict[int, Parameter]:
        parts = [body.part for body in self._bodies]
        dag = parts[0].dag
        suffixes = {node: "out" for part in parts for node in part.writes}
        suffixes |= {node: "io" for part in parts for node in part.overwrites.values()}
        taken: set[str] = set()
        parameters = {}
        for node in arguments_of(self._bodies):
            name = spelling.unique_name(
                spelling.label_of(dag, node), suffixes.get(node, "in"), taken
            )
            type_ = dag[node].type
            storage = spelling.storage_type(type_.dtype)
            parameters[node] = Parameter(name, storage, str(type_), node in suffixes)
        return parameters

    def _describe(
        self, body: Body, number: int, parameters: dict[int, Parameter]
    ) -> dict[str, Any]:
        part, layout = body.part, body.layout
        own = {node: parameters[node] for node in _buffer_nodes(part)}
        buffers = Buffers({node: parameter.name for node, parameter in own.items()})
        buffers |= {node: buffers[source] for node, source in part.overwrites.items()}
        text = templates.render(
            layout.template, layout=layout, index=index_type(part), **layout.code(part, buffers)
        )
        return {
            "name": f"{spelling.identifier(body.labels[0])}_k{self._number}_part{number}",
            "layout": layout,
            "index": index_type(part),
            "parameters": list(own.values()),
            "slices": [
                (buffers[node], buffers[part.dag.operands(node)[-1]], part.dag[node].type.count)
                for node in part.stepped
            ],
            "text": text,
        }
