"""The `cpu` device: each kernel's nodes, evaluated by their ops' NumPy references."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from graphc.artifact import MAIN_STREAM, Launch, Schedule
from graphc.errors import Error
from graphc.fusion.fusion import Fusion
from graphc.ir.types import TupleType
from graphc.ops.scatter_rows import ScatterRows
from graphc.runtime.context import Buffer, Event
from graphc.runtime.host import Evaluator, HostContext, bytes_of, wait_quietly
from graphc.runtime.worker import Future, Worker
from graphc.schedule.origins import Kernel
from graphc.schedule.plan import Plan


class CpuContext(HostContext):
    """A context on which one worker thread serves all the streams, in the order of the plan."""

    runs_cuda = False

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._worker = Worker(name)

    def enqueue(self, work: Callable[[], object], stream: int) -> None:
        self._worker.submit(work)

    def record(self, stream: int = MAIN_STREAM) -> Event:
        return self._worker.mark()

    def wait_for(self, event: Event, stream: int = MAIN_STREAM) -> None:
        if not (isinstance(event, Future) and (event.worker is self._worker or event.is_done())):
            self._worker.submit(lambda: wait_quietly(event))

    def evaluators(self, launches: Sequence[Launch], schedule: Schedule) -> list[Evaluator]:
        if not isinstance(schedule, Plan):
            raise Error(f"{self} evaluates a plan's ops, and an artifact has only their CUDA")
        return [_evaluator(schedule.origins.kernels[launch.number]) for launch in launches]


def _evaluator(kernel: Kernel) -> Evaluator:
    fusions = [_Evaluation(body.fusion, kernel) for body in kernel.bodies]

    def evaluate(regions: Sequence[Buffer]) -> None:
        try:
            with np.errstate(all="ignore"):
                for fusion in fusions:
                    fusion.run(regions)
        except MemoryError as error:
            raise Error(f"{kernel.context} ran out of memory in {kernel.name}: {error}") from None

    return evaluate


class _Evaluation:
    def __init__(self, fusion: Fusion, kernel: Kernel) -> None:
        dag = fusion.dag
        self._fusion = fusion
        self._buffers = {
            node: (kernel.spans[node], dag[node].type) for node in fusion.reads + fusion.writes
        }
        self._scatters = [
            (x, op) for x in fusion.anchors if isinstance(op := dag[x].op, ScatterRows)
        ]
        scatters = [node for node, _ in self._scatters]
        # A tuple's own buffer is a workspace, which NumPy does not need.
        arrays = (node for node in fusion.writes if not isinstance(dag[node].type, TupleType))
        self._stored = [node for node in arrays if node not in scatters]
        last_user = {x: node for node in (*fusion.nodes, *scatters) for x in dag.operands(node)}
        finished: dict[int, list[int]] = defaultdict(list)
        for operand in last_user.keys() - fusion.writes:
            finished[last_user[operand]].append(operand)
        nodes = (node for node in fusion.nodes if node not in scatters)
        self._steps = [(x, dag[x].op.evaluate, dag.operands(x), finished[x]) for x in nodes]

    def run(self, regions: Sequence[Buffer]) -> None:
        memory = {node: self._array(node, regions) for node in self._buffers}
        if any(memory[node].item() != side for node, side in self._fusion.conditions):
            return
        values = {node: memory[node] for node in self._fusion.reads}
        for node, evaluate, operands, finished in self._steps:
            values[node] = evaluate(*(values[operand] for operand in operands))
            for operand in finished:
                del values[operand]
        # A result may be a view of state that another result is about to replace.
        replaced = [memory[node] for node in self._fusion.overwrites]
        for node in self._stored:
            if any(np.may_share_memory(values[node], state) for state in replaced):
                values[node] = values[node].copy()
        for node in self._stored:
            memory[node][...] = values[node]
        for node, scatter in self._scatters:
            scatter.write(memory[node], *(values[x] for x in self._fusion.dag.operands(node)[1:]))

    def _array(self, node: int, regions: Sequence[Buffer]) -> np.ndarray:
        (region, offset, _), type_ = self._buffers[node]
        if node in self._fusion.stepped:
            offset += int(self._array(self._fusion.dag.operands(node)[-1], regions)) * type_.nbytes
        return np.ndarray(type_.extents, type_.dtype, bytes_of(regions[region]), offset)
