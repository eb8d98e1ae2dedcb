"""How a sharded program's inputs and state are stored."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from graphc.ir.dag import Computation, Dag
from graphc.ir.sharding import REPLICATED, Sharding, Split
from graphc.ir.state import Role, owner_of
from graphc.ir.types import TensorType
from graphc.ops.collective import Shard
from graphc.ops.creation import Input, State
from graphc.ops.tuples import GetTupleElement


@dataclass(frozen=True)
class Storage:
    inputs: Mapping[str, Sharding]
    states: Mapping[str, Sharding]
    gathered: frozenset[str]  # the params that are split only to be stored, and gathered for use
    gathered_bytes: int

    def of_input(self, name: str) -> Sharding:
        return self.inputs.get(name, REPLICATED)

    def of_state(self, name: str) -> Sharding:
        return self.states.get(name, REPLICATED)


def choose_storage(
    computation: Computation,
    count: int,
    given: Mapping[str, Sharding],
    axes: Mapping[str, int | None],
    fully_sharded: Collection[str],
) -> Storage:
    """Shard inputs as they are `given`; otherwise as `axes` says, and then as the hints do.

    Those of the `fully_sharded` params that are left are split too.
    """
    dag, live = computation.dag, computation.live_nodes()
    leaves = [
        (op, dag[node].type) for node in live if isinstance(op := dag[node].op, Input | State)
    ]
    states = {op.key: type_ for op, type_ in leaves if isinstance(op, State)}
    states |= {name: dag[node].type for name, node in computation.updates.items()}
    axes = {**_params_behind_hints(dag, live, count), **axes}
    left = (name for name in states.keys() & fully_sharded if name not in axes)
    gathered = {x: axis for x in left if (axis := _stored_axis(states[x], count)) is not None}
    axes |= gathered

    def sharding(name: str, type_: TensorType) -> Sharding:
        if Role.of(name) is Role.OPTIMIZER:  # it is sharded like its param
            param = owner_of(name)
            name = param if param in states and states[param].shape == type_.shape else name
        axis = axes.get(name)
        return REPLICATED if axis is None else Split.evenly(axis, type_.extents[axis], count)

    inputs = {op.key: sharding(op.key, type_) for op, type_ in leaves if isinstance(op, Input)}
    return Storage(
        {**inputs, **given},
        {name: sharding(name, type_) for name, type_ in states.items()},
        frozenset(gathered),
        sum(states[name].nbytes for name in gathered),
    )


def splits_of_updates(computation: Computation, storage: Storage) -> dict[int, Split]:
    """Return how the gathered params' updates are split, back as far as the gradients."""
    dag = computation.dag
    own = (x for x in computation.updates.items() if owner_of(x[0]) in storage.gathered)
    wanted = {node: x for name, node in own if isinstance(x := storage.of_state(name), Split)}
    for node in reversed(computation.live_nodes() if wanted else ()):
        if node not in wanted or dag[node].loops:
            continue
        (op, _, _, _), operands, split = dag[node], dag.operands(node), wanted[node]
        for operand in operands if op.is_elementwise else ():
            wanted.setdefault(operand, split)
        for axis, extent in enumerate(dag[operands[0]].type.extents if op.is_permutation else ()):
            if extent == sum(split.sizes):
                partition = op.shard(0, split.along(axis), dag[operands[0]].type)
                if partition and partition.result == split:
                    wanted.setdefault(operands[0], split.along(axis))
    return wanted


def _stored_axis(type_: TensorType, count: int) -> int | None:
    """Choose the first axis that gives every rank a share. A gather along axis 0 needs no copy."""
    sizes = [min(extent, count) for extent in type_.extents]
    return sizes.index(max(sizes)) if type_.count > 1 else None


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
