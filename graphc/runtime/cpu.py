"""The `cpu` device: each kernel's nodes, evaluated by their ops' NumPy references."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphc.passes.part import Part
from graphc.runtime.context import Buffer, Event, Executable
from graphc.runtime.host import Finished, HostContext, bytes_of
from graphc.schedule.plan import Plan


class CpuContext(HostContext):
    def load(self, plan: Plan) -> Executable:
        return _CpuExecutable(plan)


class _CpuExecutable(Executable):
    def __init__(self, plan: Plan) -> None:
        self._parts = [
            _Evaluation(body.part, plan) for kernel in plan.kernels for body in kernel.bodies
        ]

    def run(self, regions: Sequence[Buffer]) -> Event:
        with np.errstate(all="ignore"):
            for part in self._parts:
                part.run(regions)
        return Finished()


class _Evaluation:
    def __init__(self, part: Part, plan: Plan) -> None:
        dag = part.dag
        self._part = part
        self._buffers = {
            node: (plan.places[node], dag[node].type) for node in part.reads + part.writes
        }
        last_user = {operand: node for node in part.nodes for operand in dag.operands(node)}
        self._steps = [
            (
                node,
                dag[node].op.reference,
                operands := dag.operands(node),
                {each for each in operands if last_user[each] == node and each not in part.writes},
            )
            for node in part.nodes
        ]

    def run(self, regions: Sequence[Buffer]) -> None:
        memory = {
            node: np.ndarray(type_.extents, type_.dtype, bytes_of(regions[region]), offset)
            for node, ((region, offset), type_) in self._buffers.items()
        }
        values = {node: memory[node] for node in self._part.reads}
        for node, reference, operands, finished in self._steps:
            values[node] = np.asarray(reference(*(values[operand] for operand in operands)))
            for operand in finished:
                del values[operand]
        # A result may be a view of state that another result is about to replace.
        replaced = [memory[node] for node in self._part.overwrites]
        for node in self._part.writes:
            if any(np.may_share_memory(values[node], state) for state in replaced):
                values[node] = values[node].copy()
        for node in self._part.writes:
            memory[node][...] = values[node]
