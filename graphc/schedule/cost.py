"""The cost model. Its constants are fixed, so that a plan never depends on a measurement.

`python -m benchmarks.cost_model` sets them beside measured kernels.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from graphc.card import Card
from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.kernels.gemm.tiles import GemmProblem, best_tile
from graphc.loops.op import Loop
from graphc.ops.attention import KERNELS, Attention
from graphc.ops.linalg import MatMul


@dataclass(frozen=True)
class Speed:
    multiply_adds: float  # a second, in a float32 product by FMA
    instructions: float  # a second, in the units of `Op.cost`
    bandwidth: float  # bytes a second
    launch: float  # seconds for a kernel that does nothing
    handoff: float  # seconds that the host takes to enqueue an event or a transfer
    card: Card | None = None  # if products run as `passes.tiles` models them

    @staticmethod
    def of_gpu(card: Card) -> Speed:
        row, cycles = card.architecture, card.multiprocessors * card.hertz
        # A share of a card can draw more than its share of the bandwidth.
        drawing = min(1.75 * card.multiprocessors, row.multiprocessors)
        bandwidth = drawing * card.memory_rate * card.hertz
        return Speed(
            0.72 * row.fma * cycles, 1.8 * row.fma * cycles, bandwidth, 1.5e-6, 25e-6, card
        )


HOST_SPEED = Speed(
    multiply_adds=70e9, instructions=12e9, bandwidth=2.5e9, launch=2e-4, handoff=1e-4
)
_HOST_SLOWNESS = 300  # on a loop's body, against a GPU
_ATTENTION_EFFICIENCY = 0.45  # the part of the tensor cores' peak that it reaches
_BUS_BANDWIDTH = 20e9  # between two cards, or a card and the host


@dataclass(frozen=True)
class Target:
    """What the scheduler knows of a context."""

    name: str
    card: Card
    speed: Speed
    memory: str  # contexts with equal names here copy to each other without crossing a bus
    memory_limit: int | None
    winners: Mapping[str, str] | None = None  # of tuning


def fusion_seconds(fusion: Fusion, speed: Speed) -> float:
    """Without the launch."""
    if isinstance(fusion.anchor, Loop):
        strategy = fusion.anchor.strategy
        return strategy.body.steps * strategy.step_seconds * (1 if speed.card else _HOST_SLOWNESS)
    dag, elements = fusion.dag, fusion.group.elements
    is_product = isinstance(fusion.anchor, MatMul)
    # A gather reads no more of a table than it writes.
    counts = {node: dag[node].type.count for node in fusion.reads + fusion.writes}
    moved = sum(
        (count if is_product else min(count, elements)) * dag[node].type.dtype.itemsize
        for node, count in counts.items()
    )
    work = sum(dag[node].op.cost * min(dag[node].type.count, elements) for node in fusion.nodes)
    computing = work / speed.instructions
    if is_product:
        problem = GemmProblem.of(fusion)
        if speed.card is None:
            computing += elements * problem.k_per_split / speed.multiply_adds
        else:
            computing += best_tile(problem, speed.card)[1] / speed.card.hertz
    if isinstance(op := fusion.anchor, Attention):
        q, k = (dag[node].type for node in dag.operands(fusion.group.members[0])[:2])
        products = (2 + KERNELS.index(op.siblings)) / (1 + op.is_causal)
        computing = products * q.count * k.extents[2] / _attention_speed(q.dtype, speed)
    return max(computing, moved / speed.bandwidth)


def _attention_speed(dtype: dtypes.DType, speed: Speed) -> float:
    """In multiply-adds a second."""
    if (card := speed.card) is None or dtype not in dtypes.HALVES or not card.mma_rate(dtype):
        return speed.multiply_adds / 2
    rate = card.architecture.tensor16 if card.has_wgmma else card.mma_rate(dtype)
    return _ATTENTION_EFFICIENCY * rate * card.multiprocessors * card.hertz


def transfer_seconds(nbytes: int, source: Target, destination: Target) -> float:
    bandwidth = (
        source.speed.bandwidth / 2 if source.memory == destination.memory else _BUS_BANDWIDTH
    )
    return source.speed.handoff + destination.speed.handoff + nbytes / bandwidth
