"""The family of maps and views, which is that of every op that has no other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from graphc.card import Card
from graphc.dynamic.limits import Limits
from graphc.dynamic.liveness import Liveness
from graphc.fusion.fusion import Fusion
from graphc.fusion.group import FusionGroup
from graphc.ir.dag import Dag
from graphc.ir.op import Op
from graphc.kernels.config import THREADS, KernelConfig
from graphc.kernels.family import Family
from graphc.kernels.pointwise.config import MapConfig
from graphc.kernels.pointwise.transpose import choose_transpose
from graphc.kernels.stages import (
    StageBudget,
    StageOption,
    vector_loop_option,
)


class PointwiseFamily(Family):
    ops = (Op,)

    def admits(self, dag: Dag, group: FusionGroup, other: FusionGroup) -> bool:
        return other.is_epilogue_of(group)

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        yield choose_transpose(fusion) or MapConfig.choose(fusion)

    def live_work(self, fusion: Fusion, facts: Liveness) -> Mapping[str, Limits]:
        return {"element": facts.of_writes(fusion.writes)}

    def stage_options(self, fusion: Fusion, budget: StageBudget) -> Iterator[StageOption]:
        config = MapConfig.choose(fusion, budget.blocks * THREADS)
        yield vector_loop_option(fusion, config, config.width, budget)
