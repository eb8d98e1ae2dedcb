"""A kernel's source: a `__device__` function for each fusion, and a `__global__` to call them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from graphc.artifact import GlobalFunction
from graphc.codegen import spelling, templates
from graphc.codegen.buffers import Buffers, label_of
from graphc.codegen.writer import index_type
from graphc.fusion.fusion import Fusion
from graphc.kernels.config import KernelConfig


@dataclass(frozen=True)
class DeviceFunction:
    """A fusion, with the configuration that its code is generated for."""

    fusion: Fusion
    config: KernelConfig

    @property
    def labels(self) -> list[str]:
        dag = self.fusion.dag
        return list(dict.fromkeys(dag[node].site.label for node in self.fusion.group.members))


@dataclass(frozen=True)
class _KernelParameter:
    name: str
    type: str
    description: str
    is_written: bool


def arguments_of(bodies: Sequence[DeviceFunction]) -> list[int]:
    """Return the nodes whose buffers a kernel takes. What is updated in place comes once."""
    nodes = (node for body in bodies for node in _buffer_nodes(body.fusion))
    return list(dict.fromkeys(nodes))


def structure_of(bodies: Sequence[DeviceFunction]) -> Hashable:
    """Return a key that is equal for kernels that one source can serve."""
    slots = {node: slot for slot, node in enumerate(arguments_of(bodies))}
    buffers = tuple(slots[node] for body in bodies for node in _buffer_nodes(body.fusion))
    return buffers, *((body.fusion.structure, body.config) for body in bodies)


def _buffer_nodes(fusion: Fusion) -> list[int]:
    return [*fusion.reads, *(node for node in fusion.writes if node not in fusion.overwrites)]


class KernelCode:
    """One `__global__` function, for all kernels of one structure. Its CUDA is rendered on use."""

    def __init__(
        self, bodies: Sequence[DeviceFunction], number: int, triggers_early: bool = False
    ) -> None:
        self._bodies, self._number, self.triggers_early = bodies, number, triggers_early
        self.prefetches = any(body.config.prefetches for body in bodies)
        labels = dict.fromkeys(label for body in bodies for label in body.labels)
        self.name = f"{spelling.identifier(' '.join(itertools.islice(labels, 3)))}_k{number}"
        self.argument_count = len(arguments_of(bodies))
        self.blocks = sum(body.config.tiles for body in bodies)
        self.expansion = max(body.config.expansion for body in bodies)
        self.threads = bodies[0].config.threads
        wishes = (body.config.resident_blocks for body in bodies)
        self.resident_blocks = min(filter(None, wishes), default=None)
        self.shared_bytes = max(body.config.shared_bytes for body in bodies)
        headers = (header for body in bodies for header in body.config.headers)
        self.headers = list(dict.fromkeys(["graphc.cuh", *headers]))
        # Only a body that has the launch to itself has these. Its reads are the first arguments.
        self.cluster, self.tensor_maps = bodies[0].config.cluster, bodies[0].config.tensor_maps
        self.is_persistent = bodies[0].config.is_persistent
        # The wait's branch hides from nvcc that warps stay converged, which slows a loop's steps.
        self.starts_early = not self.is_persistent
        self.is_grid_wide = bodies[0].config.is_grid_wide

    @cached_property
    def source(self) -> str:
        parameters = self._parameters()
        ends = itertools.accumulate(body.config.tiles for body in self._bodies)
        bodies = [
            self._describe(body, number, parameters)
            | {"start": end - body.config.tiles, "end": end}
            for number, (body, end) in enumerate(zip(self._bodies, ends, strict=True))
        ]
        return templates.render(
            "kernel.cu.j2", kernel=self, parameters=list(parameters.values()), bodies=bodies
        )

    def rendered(self) -> GlobalFunction:
        """Return the function as plain data, with its source."""
        return GlobalFunction(
            name=self.name,
            source=self.source,
            blocks=self.blocks,
            threads=self.threads,
            cluster=self.cluster,
            shared_bytes=self.shared_bytes,
            is_cooperative=self.is_grid_wide,
            starts_early=self.starts_early,
            is_co_resident=self.triggers_early or self.prefetches,
            argument_count=self.argument_count,
            tensor_maps=tuple(self.tensor_maps),
            effort=len(self.source) * self.expansion,
            has_user_code=self.has_user_code,
        )

    @property
    def has_user_code(self) -> bool:
        return any(body.config.has_user_code(body.fusion) for body in self._bodies)

    def _parameters(self) -> dict[int, _KernelParameter]:
        fusions = [body.fusion for body in self._bodies]
        dag = fusions[0].dag
        suffixes = {node: "out" for fusion in fusions for node in fusion.writes}
        suffixes |= {node: "io" for fusion in fusions for node in fusion.overwrites.values()}
        taken: set[str] = set()
        parameters = {}
        for node in arguments_of(self._bodies):
            name = spelling.unique_name(label_of(dag, node), suffixes.get(node, "in"), taken)
            type_ = dag[node].type
            storage = spelling.storage_type(type_.dtype)
            parameters[node] = _KernelParameter(name, storage, str(type_), node in suffixes)
        return parameters

    def _describe(
        self, body: DeviceFunction, number: int, parameters: dict[int, _KernelParameter]
    ) -> dict[str, Any]:
        fusion, config = body.fusion, body.config
        own = {node: parameters[node] for node in _buffer_nodes(fusion)}
        buffers = Buffers({node: parameter.name for node, parameter in own.items()})
        buffers |= {node: buffers[source] for node, source in fusion.overwrites.items()}
        text = templates.render(
            config.template,
            config=config,
            index=index_type(fusion),
            live={
                axis: [(f"*{buffers[node]}", period) for node, period in counts]
                for axis, counts in fusion.live.items()
            },
            **config.code(fusion, buffers),
        )
        return {
            "name": f"{spelling.identifier(body.labels[0])}_k{self._number}_fusion{number}",
            "config": config,
            "index": index_type(fusion),
            "parameters": list(own.values()),
            "exits": [f"{'!' * side}*{buffers[node]}" for node, side in fusion.conditions],
            "slices": [
                (buffers[node], buffers[fusion.dag.operands(node)[-1]], fusion.dag[node].type.count)
                for node in fusion.stepped
            ],
            "text": text,
        }
