"""The family of attention: one kernel forward, and one each for dQ and for dK and dV."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from graphc.card import Card, Speed
from graphc.dynamic.limits import Limits
from graphc.dynamic.liveness import Liveness
from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.kernels.attention.config import AttentionConfig
from graphc.kernels.attention.liveness import live_tiles
from graphc.kernels.attention.lowering import tile_attention
from graphc.kernels.attention.ops import FlashAttention, MergeSplits, SplitAttention
from graphc.kernels.attention.split_kv import MergeSplitsConfig, SplitKvConfig
from graphc.kernels.config import KernelConfig
from graphc.kernels.family import Family, LoweringOptions, Unit
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.layouts import find_strides
from graphc.ops.attention import DBIAS, DKV, DQ, FORWARD, GRAD, KEY, QUERY, VALUE, Attention
from graphc.ops.collective import materialize
from graphc.ops.core import Value

_GEMMS = {FORWARD: 2, DQ: 3, DKV: 4, DBIAS: 2}  # of the scores' size, which each computes again
_EFFICIENCY = 0.45  # the part of the tensor cores' peak that it reaches


class AttentionFamily(Family):
    ops, needs_launch = (Attention,), "one of its kernels needs a launch of its own"

    def rewrite(self, computation: Computation, options: LoweringOptions) -> Computation:
        card = options.card
        if options.precision == "fma":
            card = replace(
                card, architecture=card.architecture._replace(mma_sync16=0, has_wgmma=False)
            )
        return tile_attention(computation, replace(options, card=card))

    def lower(
        self, op: FlashAttention, operands: Sequence[Value], options: LoweringOptions
    ) -> Value | None:
        """Store the operands that TMA could not load in place."""
        if op.tile.engine is not Engine.WGMMA:
            return None
        graph = operands[0].graph
        arrays = [slot for slot in (QUERY, KEY, VALUE, GRAD) if op.rereads(slot)]
        stored = (
            materialize(x) if slot in arrays and not find_strides(graph.dag, x.node) else x
            for slot, x in enumerate(operands)
        )
        return graph.apply(op, *stored)

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        yield AttentionConfig.of(fusion, card)

    def live_work(self, fusion: Fusion, facts: Liveness) -> Mapping[str, Limits]:
        return live_tiles(fusion, facts)

    def compute_seconds(self, fusion: Fusion, speed: Speed) -> float:
        ((unit, count),), card = self.multiply_adds(fusion), speed.card
        dtype = fusion.dag[fusion.dag.operands(fusion.group.leader)[0]].type.dtype
        if card is None or unit is not Unit.TENSOR_16 or not card.mma_rate(dtype):
            return count / (speed.multiply_adds / 2)
        rate = card.architecture.tensor16 if card.has_wgmma else card.mma_rate(dtype)
        return count / (_EFFICIENCY * rate * card.multiprocessors * card.hertz)

    def multiply_adds(self, fusion: Fusion) -> Iterator[tuple[Unit, int]]:
        op = fusion.leader
        assert isinstance(op, FlashAttention)
        yield _unit_and_count(fusion, op.tile.engine, _GEMMS[op.results] / (1 + op.is_causal))


class SplitKvFamily(Family):
    """Attention for a few queries, which memory bounds. `AttentionFamily` hands it those."""

    ops, needs_launch = (SplitAttention, MergeSplits), AttentionFamily.needs_launch

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        is_merge = isinstance(fusion.leader, MergeSplits)
        yield MergeSplitsConfig.of(fusion) if is_merge else SplitKvConfig.of(fusion)

    def multiply_adds(self, fusion: Fusion) -> Iterator[tuple[Unit, int]]:
        if isinstance(op := fusion.leader, SplitAttention):
            yield _unit_and_count(fusion, op.tile.engine, _GEMMS[FORWARD])


def _unit_and_count(fusion: Fusion, engine: Engine, gemms: float) -> tuple[Unit, int]:
    q, k = (fusion.dag[node].type for node in fusion.dag.operands(fusion.group.leader)[:2])
    on_cores = Unit.TENSOR_16 if q.dtype in dtypes.HALVES else Unit.TENSOR_SPLIT
    unit = Unit.fma(q.dtype) if engine is Engine.FMA else on_cores
    return unit, int(gemms * q.count * k.extents[2])
