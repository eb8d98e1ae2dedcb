"""The family of depthwise convolutions. templates/depthwise/depthwise.cuh has the algorithms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from graphc.card import Card, Speed
from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import FusionTracer, VectorLoop, Writer, reader_of, vector_index
from graphc.fusion.fusion import Fusion
from graphc.fusion.group import FusionGroup
from graphc.ir import dtypes
from graphc.ir.dag import Dag
from graphc.ir.index import Index
from graphc.ir.scalar import Given
from graphc.kernels.config import KernelConfig, ceil_div
from graphc.kernels.depthwise.lowering import DepthwiseConvolution
from graphc.kernels.depthwise.tiles import THREADS, DepthwiseProblem, DepthwiseTile, ranked_tiles
from graphc.kernels.family import Family, Unit

_TUNED = 12  # of the tiles that are predicted to be fastest


@dataclass(frozen=True)
class DepthwiseConfig(KernelConfig):
    template, header = "depthwise/depthwise.cu.j2", "depthwise/depthwise.cuh"
    expansion = 8

    problem: DepthwiseProblem
    tile: DepthwiseTile
    splits: int

    @property
    def tuning_name(self) -> str:
        return repr(self.tile)

    @property
    def threads(self) -> int:
        return THREADS

    @property
    def resident_blocks(self) -> int:
        return self.tile.resident_blocks(self.problem)

    @property
    def tiles(self) -> int:
        problem, tile = self.problem, self.tile
        vectors = problem.channels // tile.width
        if problem.gives_weight:
            return self.splits * ceil_div(vectors, tile.lanes(problem))
        return ceil_div(vectors * tile.strips(problem), THREADS)

    @property
    def shared_bytes(self) -> int:
        """For the weight's gradient: each thread's sums for one row of taps."""
        problem = self.problem
        sums = problem.across.taps * problem.inputs * self.tile.width * problem.gives_weight
        return THREADS * sums * dtypes.widened(problem.dtype).itemsize

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        def pointer(node: int) -> str:
            while node not in fusion.reads:  # lowering has left only reshapes in between
                (node,) = fusion.dag.operands(node)
            return buffers[node]

        x, other = fusion.dag.operands(fusion.group.leader)
        problem, width = self.problem, self.tile.width
        if problem.gives_weight:
            sums = buffers[fusion.group.leader]
            return {"image": pointer(x), "grad": pointer(other), "sums": sums}
        channel = vector_index("channel", problem.channels, width)
        offset = channel * problem.weights + Index.variable("tap", problem.weights)
        weight = reader_of(fusion, buffers, other, offset, width, "tap")
        return {"image": pointer(x), "weight": weight, "epilogue": self._epilogue(fusion, buffers)}

    def _epilogue(self, fusion: Fusion, buffers: Buffers) -> VectorLoop:
        problem, tracer, width = self.problem, FusionTracer(fusion), self.tile.width
        offset = Index.variable("pixel", problem.pixels) * problem.channels
        offset += vector_index("channel", problem.channels, width)
        for member in fusion.group.members:
            if member == fusion.group.anchor:
                varying = offset + Index.variable("sums", 2)  # even in an image of one pixel
                tracer.define(member, Given(problem.dtype, "sums", varying, is_vector=True))
            else:
                tracer.define_maps([member], offset)
        values = [tracer.to_store[node] for node in fusion.writes]
        loop = Writer(fusion, tracer, buffers, values).vector_loop(width, "pixel", "sums")
        for node, value in zip(fusion.writes, values, strict=True):
            loop.store(node, offset, value)
        return loop

    def __str__(self) -> str:
        tile = self.tile
        return f"{self.problem}, {tile.rows} x {tile.columns} x {tile.width} to a thread"


class DepthwiseFamily(Family):
    """An output takes in maps as its epilogue."""

    ops, needs_launch = (DepthwiseConvolution,), "one of its kernels needs a launch of its own"

    def admits(self, dag: Dag, group: FusionGroup, other: FusionGroup) -> bool:
        return dag[group.leader].op.attributes["gives"] == "output" and other.is_epilogue_of(group)

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        op, problem = _problem_of(fusion)
        for tile in [op.tile] if op.tile else ranked_tiles(problem, card)[:_TUNED]:
            yield DepthwiseConfig(problem, tile, op.splits)

    def compute_seconds(self, fusion: Fusion, speed: Speed) -> float:
        ((_, count),) = self.multiply_adds(fusion)
        return super().compute_seconds(fusion, speed) + count / speed.multiply_adds

    def multiply_adds(self, fusion: Fusion) -> Iterator[tuple[Unit, int]]:
        _, problem = _problem_of(fusion)
        yield Unit.fma(problem.dtype), problem.pixels * problem.channels * problem.weights


def _problem_of(fusion: Fusion) -> tuple[DepthwiseConvolution, DepthwiseProblem]:
    op = fusion.leader
    assert isinstance(op, DepthwiseConvolution)
    types = (fusion.dag[node].type for node in fusion.dag.operands(fusion.group.leader))
    return op, DepthwiseProblem.of(op, *types)
