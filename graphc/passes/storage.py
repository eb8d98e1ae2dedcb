"""How a sharded program's inputs and state are stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from graphc.ir.dag import Computation, Dag
from graphc.ir.sharding import REPLICATED, Sharding, Split
from graphc.ir.state import Role
from graphc.ir.types import TensorType
from graphc.ops.collective import Shard
from graphc.ops.creation import Input, State
from graphc.ops.tuples import GetTupleElement


@dataclass(frozen=True)
class Storage:
    inputs: Mapping[str, Sharding]
    states: Mapping[str, Sharding]

    def of_input(self, name: str) -> Sharding:
        return self.inputs.get(name, REPLICATED)

    def of_state(self, name: str) -> Sharding:
        return self.states.get(name, REPLICATED)


def choose_storage(
    computation: Computation,
    count: int,
    given: Mapping[str, Sharding],
    axes: Mapping[str, int | None],
) -> Storage:
    """Shard inputs as they are `given`; otherwise as `axes` says, and then as the hints do."""
    dag, live = computation.dag, computation.live_nodes()
    leaves = [
        (op, dag[node].type) for node in live if isinstance(op := dag[node].op, Input | State)
    ]
    states = {op.key: type_ for op, type_ in leaves if isinstance(op, State)}
    axes = {**_params_behind_hints(dag, live, count), **axes}

    def sharding(name: str, type_: TensorType) -> Sharding:
        if Role.of(name) is Role.OPTIMIZER:  # it lies like its param
            param = name.removeprefix(Role.OPTIMIZER.value).rpartition("/")[0]
            name = param if param in states and states[param].shape == type_.shape else name
        axis = axes.get(name)
        return REPLICATED if axis is None else Split.evenly(axis, type_.extents[axis], count)

    states |= {name: dag[node].type for name, node in computation.updates.items()}
    inputs = {op.key: sharding(op.key, type_) for op, type_ in leaves if isinstance(op, Input)}
    return Storage(
        {**inputs, **given}, {name: sharding(name, type_) for name, type_ in states.items()}
    )


def _params_behind_hints(dag: Dag, live: list[int], count: int) -> dict[str, int]:
    """Find the params' axes that hints imply: to split a layer's units is to split its weight."""
    wanted: dict[int, int] = {}
    axes = {}
    for node in reversed(live):
        op, operands = dag[node].op, dag.operands(node)
        if isinstance(op, Shard):
            if op.axis is not None and op.is_firm:
                wanted[operands[0]] = op.axis
        elif node in wanted and isinstance(op, State):
            axes[op.key] = wanted[node]
        elif node in wanted and isinstance(op, GetTupleElement):
            wanted.setdefault(operands[0], wanted[node])
        elif node in wanted:
            types = [dag[operand].type for operand in operands]
            for slot, type_ in enumerate(types):
                for axis, extent in enumerate(type_.extents):
                    partition = op.shard(slot, Split.evenly(axis, extent, count), *types)
                    if (
                        extent > 1
                        and partition
                        and isinstance(partition.result, Split)
                        and partition.result.axis == wanted[node]
                    ):
                        wanted.setdefault(operands[slot], axis)
    return axes
