"""The cost model. Its constants are fixed, so that a plan never depends on a measurement.

`python -m benchmarks.cost_model` sets them beside measured kernels.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from graphc.card import Card
from graphc.ir import dtypes
from graphc.ops.attention import KERNELS, Attention
from graphc.ops.linalg import MatMul
from graphc.ops.loop import Loop
from graphc.passes.part import Part
from graphc.passes.tiles import Product, best_tile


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
        units = card.multiprocessors
        return Speed(160e9 * units, 400e9 * units, min(40e9 * units, 3e12), 1.5e-6, 25e-6, card)


HOST_SPEED = Speed(
    multiply_adds=70e9, instructions=12e9, bandwidth=2.5e9, launch=2e-4, handoff=1e-4
)
CYCLES_A_SECOND = 1.75e9
_HOST_SLOWNESS = 300  # on a loop's body, against a GPU
_ATTENTION_SPEEDUP = 10  # on tensor cores, against a product by FMA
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


def part_seconds(part: Part, speed: Speed) -> float:
    """Without the launch."""
    if isinstance(part.anchor, Loop):
        way = part.anchor.way
        return way.body.steps * way.step_seconds * (1 if speed.card else _HOST_SLOWNESS)
    dag, elements = part.dag, part.group.elements
    is_product = isinstance(part.anchor, MatMul)
    # A gather reads no more of a table than it writes.
    counts = {node: dag[node].type.count for node in part.reads + part.writes}
    moved = sum(
        (count if is_product else min(count, elements)) * dag[node].type.dtype.itemsize
        for node, count in counts.items()
    )
    work = sum(dag[node].op.cost * min(dag[node].type.count, elements) for node in part.nodes)
    computing = work / speed.instructions
    if is_product:
        product = Product.of(part)
        if speed.card is None:
            computing += elements * product.piece / speed.multiply_adds
        else:
            computing += best_tile(product, speed.card)[1] / CYCLES_A_SECOND
    if isinstance(op := part.anchor, Attention):
        q, k = (dag[node].type for node in dag.operands(part.group.members[0])[:2])
        products = (2 + KERNELS.index(op.siblings)) / (1 + op.is_causal)
        speedup = _ATTENTION_SPEEDUP if speed.card and q.dtype in dtypes.HALVES else 1 / 2
        computing = products * q.count * k.extents[2] / (speedup * speed.multiply_adds)
    return max(computing, moved / speed.bandwidth)


def transfer_seconds(nbytes: int, source: Target, destination: Target) -> float:
    bandwidth = (
        source.speed.bandwidth / 2 if source.memory == destination.memory else _BUS_BANDWIDTH
    )
    return source.speed.handoff + destination.speed.handoff + nbytes / bandwidth
