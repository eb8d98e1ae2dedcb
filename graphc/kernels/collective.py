"""Collectives as a family: a link carries them, so they have no kernel and take in no nodes."""

from __future__ import annotations

from graphc.card import Speed
from graphc.fusion.fusion import Fusion
from graphc.kernels.family import Family
from graphc.ops.spmd import Collective


class CollectiveFamily(Family):
    ops = (Collective,)

    def seconds(self, fusion: Fusion, speed: Speed) -> float:
        return 0.0
