"""Making a plan."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from graphc.card import Card
from graphc.ir.dag import Computation
from graphc.ir.types import TensorType
from graphc.kernels.source import Body, KernelCode, arguments_of, structure_of
from graphc.ops.creation import Constant, Input, State
from graphc.passes.fuse import fuse
from graphc.passes.pipeline import optimize
from graphc.schedule.arena import Arena
from graphc.schedule.launches import group_into_launches
from graphc.schedule.plan import Kernel, Place, Plan


def make_plan(
    computation: Computation, sizes: Mapping[str, int], training: bool, context: str, card: Card
) -> Plan:
    optimized, faults = optimize(computation, sizes, training, card)
    fused = fuse(optimized)
    launches = group_into_launches(fused.parts, card)
    memory = _Memory(fused.computation, launches)
    codes: dict[Hashable, KernelCode] = {}
    kernels = []
    for bodies in launches:
        if (structure := structure_of(bodies)) not in codes:
            codes[structure] = KernelCode(bodies, len(codes))
        arguments = tuple(memory.places[node] for node in arguments_of(bodies))
        kernels.append(Kernel(codes[structure], context, tuple(bodies), arguments))
    return Plan(
        context=context,
        card=card,
        kernels=tuple(kernels),
        inputs=memory.inputs,
        states=memory.states,
        updated=frozenset(fused.computation.updates),
        outputs=tuple(optimized.dag[node].type for node in optimized.outputs),
        constants=memory.constants,
        scratch_bytes=memory.scratch.size,
        places=memory.places,
        faults=faults,
    )


class _Memory:
    """A place for every node that a kernel reads or writes. An update takes its state's place."""

    def __init__(self, computation: Computation, launches: Sequence[Sequence[Body]]) -> None:
        dag = self._dag = computation.dag
        used = sorted({node for bodies in launches for node in arguments_of(bodies)})
        inputs = {op.key: node for node in used if isinstance(op := dag[node].op, Input)}
        states = {op.key: node for node in used if isinstance(op := dag[node].op, State)}
        states = {**computation.updates, **states}
        self.inputs: dict[str, TensorType] = {key: dag[node].type for key, node in inputs.items()}
        self.states: dict[str, TensorType] = {key: dag[node].type for key, node in states.items()}
        regions = [*inputs.values(), *states.values(), *computation.outputs]
        self.places = {node: Place(region) for region, node in enumerate(regions)}
        self.places |= {new: self.places[states[key]] for key, new in computation.updates.items()}
        self.constants = self._pack_constants(used, len(regions))
        self.scratch = self._share_scratch(launches, len(regions) + 1)

    def _pack_constants(self, used: Sequence[int], region: int) -> np.ndarray:
        arena = Arena()
        arrays = {node: op.value for node in used if isinstance(op := self._dag[node].op, Constant)}
        self.places |= {node: Place(region, arena.allocate(x.nbytes)) for node, x in arrays.items()}
        packed = np.zeros(arena.size, np.uint8)
        for node, array in arrays.items():
            packed[self.places[node].offset :][: array.nbytes] = array.reshape(-1).view(np.uint8)
        return packed

    def _share_scratch(self, launches: Sequence[Sequence[Body]], region: int) -> Arena:
        """An intermediate holds memory from the launch that writes it to the last that reads."""
        arena = Arena()
        temporaries = [
            [node for node in arguments_of(bodies) if node not in self.places]
            for bodies in launches
        ]
        last_use = {node: number for number, nodes in enumerate(temporaries) for node in nodes}
        for number, nodes in enumerate(temporaries):
            for node in nodes:
                if node not in self.places:
                    self.places[node] = Place(region, arena.allocate(self._dag[node].type.nbytes))
            for node in nodes:
                if last_use[node] == number:
                    arena.release(self.places[node].offset, self._dag[node].type.nbytes)
        return arena
