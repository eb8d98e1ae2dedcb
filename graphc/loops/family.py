"""Loops as a kernel family: what the fuser, scheduler and profiler see of a lowered scan."""

from __future__ import annotations

from collections.abc import Iterator

from graphc.card import Card, Speed
from graphc.fusion.fusion import Fusion
from graphc.ir.dag import Dag
from graphc.kernels.config import KernelConfig
from graphc.kernels.family import Family, Unit
from graphc.kernels.registry import family_of
from graphc.loops.op import Loop, Strategy
from graphc.loops.persistent import PersistentConfig
from graphc.loops.row_loop import RowLoopConfig
from graphc.ops.scan import ENDLESS

_HOST_SLOWNESS = 300  # on a loop's body, against a GPU
_GUESSED_STEPS = 100  # of a while loop


class LoopFamily(Family):
    ops, needs_launch = (Loop,), "the body has a loop of its own"

    def can_overwrite(self, dag: Dag, state: int, new: int) -> bool:
        """The loop may read `state` only as the first value of the carry that ends as `new`."""
        (node,), number = dag.operands(new), dag[new].op.attributes["number"]
        loop = dag[node].op
        assert isinstance(loop, Loop)
        body = loop.strategy.body
        carries = body.returned[number : number + 1]
        if isinstance(rows := loop.strategy, RowLoopConfig) and any(map(rows.is_shared, carries)):
            carries = ()
        fed = zip(body.keys, dag.operands(node), strict=True)
        return all(key in carries for key, x in fed if x == state)

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        config = _strategy(fusion)
        assert isinstance(config, KernelConfig)
        yield config

    def seconds(self, fusion: Fusion, speed: Speed) -> float:
        strategy = _strategy(fusion)
        steps = _GUESSED_STEPS if strategy.body.steps == ENDLESS else strategy.body.steps
        return steps * strategy.step_seconds * (1 if speed.card else _HOST_SLOWNESS)

    def multiply_adds(self, fusion: Fusion) -> Iterator[tuple[Unit, int]]:
        if isinstance(strategy := _strategy(fusion), PersistentConfig):
            for stage in (each.fusion for each in strategy.fusions):
                for unit, count in family_of(stage.leader).multiply_adds(stage):
                    yield unit, strategy.body.steps * count


def _strategy(fusion: Fusion) -> Strategy:
    loop = fusion.leader
    assert isinstance(loop, Loop)
    return loop.strategy
