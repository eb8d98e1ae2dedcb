"""Telling each fusion of a padded plan where its live work ends, so that it skips the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import networkx as nx

from graphc.dynamic.limits import Limit, Limits, tightest
from graphc.dynamic.liveness import Liveness
from graphc.fusion.fuser import FusedGraph
from graphc.fusion.fusion import Fusion, LiveCount
from graphc.ir import dims
from graphc.ir.op import Op
from graphc.ir.site import Site
from graphc.kernels.family import Family
from graphc.ops.dynamic import RunTimeSize


def skip_dead_tiles(
    fused: FusedGraph, outputs: Sequence[Limits], family_of: Callable[[Op], Family]
) -> FusedGraph:
    """Give the fusions their `live` counts. `outputs` are the limits of the first outputs."""
    dag, facts = fused.computation.dag, Liveness(fused.computation, outputs)

    @functools.cache
    def count_of(limit: Limit) -> LiveCount:
        return LiveCount(size_node(limit.rounded_size), limit.period)

    @functools.cache
    def size_node(size: dims.Size) -> int:
        return dag.add(RunTimeSize(size), [], Site("size", "graphc", dims.plain_text(size)))

    def with_counts(fusion: Fusion) -> Fusion:
        found = family_of(fusion.leader).live_work(fusion, facts).items()
        live = {axis: tuple(map(count_of, tightest(limits))) for axis, limits in found if limits}
        return replace(fusion, live=live)

    fusions = {fusion: with_counts(fusion) for fusion in fused.fusions}
    return replace(fused, fusions=nx.relabel_nodes(fused.fusions, fusions))
