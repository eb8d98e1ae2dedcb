"""The family of skinny GEMMs. `GemmFamily` hands it their products."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from graphc.card import Card, Speed
from graphc.dynamic.limits import Limits
from graphc.dynamic.liveness import Liveness
from graphc.fusion.fusion import Fusion
from graphc.fusion.group import FusionGroup
from graphc.ir.dag import Dag
from graphc.ir.op import Kind
from graphc.kernels.config import KernelConfig
from graphc.kernels.family import Family, Unit
from graphc.kernels.gemm.liveness import live_rows
from graphc.kernels.gemm.problem import GemmProblem
from graphc.kernels.gemm.skinny.config import SkinnyConfig
from graphc.kernels.gemm.skinny.ops import SkinnyGemm


class SkinnyFamily(Family):
    """It takes in maps as its epilogue, and a second product if its tile was chosen for two."""

    ops = (SkinnyGemm,)

    def admits(self, dag: Dag, group: FusionGroup, other: FusionGroup) -> bool:
        if other.anchor is None:
            return other.is_epilogue_of(group)
        gemms = [x for x in group.members + other.members if dag[x].op.kind is Kind.ANCHOR]
        kinds = {(dag[x].op.text, dag[x].type, dag.operands(x)[0]) for x in gemms}
        op = dag[group.leader].op
        return isinstance(op, SkinnyGemm) and len(kinds) == 1 and len(gemms) <= op.tile.products

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        yield SkinnyConfig.of(fusion, card)

    def live_work(self, fusion: Fusion, facts: Liveness) -> Mapping[str, Limits]:
        return {"row": live_rows(fusion, facts)}

    def compute_seconds(self, fusion: Fusion, speed: Speed) -> float:
        if speed.card is None:
            return sum(count for _, count in self.multiply_adds(fusion)) / speed.multiply_adds
        config = SkinnyConfig.of(fusion, speed.card)
        return config.tile.cycles(config.problem, speed.card) / speed.card.hertz

    def multiply_adds(self, fusion: Fusion) -> Iterator[tuple[Unit, int]]:
        problem = GemmProblem.of(fusion)
        yield problem.unit, len(fusion.anchors) * problem.m * problem.k * problem.n
