"""The interface of a kernel family: all that the rest of the compiler knows of its kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, ClassVar

from graphc.card import Card, Speed
from graphc.dynamic.limits import Limits
from graphc.dynamic.liveness import Liveness
from graphc.fusion.fusion import Fusion
from graphc.fusion.rule import FusionRule
from graphc.ir.dag import Computation
from graphc.ir.dtypes import FLOAT64, DType
from graphc.ir.op import Op
from graphc.ir.types import TupleType
from graphc.kernels.config import THREADS, KernelConfig, ceil_div
from graphc.kernels.stages import StageBudget, StageOption
from graphc.ops.core import Value


@dataclass(frozen=True)
class LoweringOptions:
    card: Card
    precision: str  # of the products that name none
    is_staged: bool = False  # for the stages of a persistent kernel, and not for launches
    lifts_params: bool = False  # work on params alone will be done only once
    is_batch_invariant: bool = False  # no order of summation may follow the number of rows
    is_padded: bool = False  # so that garbage lies beside the true elements
    is_for_cpu: bool = False  # the ops' references will run, and not their kernels


class Unit(Enum):
    """The hardware that does a multiply-add."""

    FMA = auto()
    FMA_64 = auto()
    TENSOR_16 = auto()
    TENSOR_TF32 = auto()
    TENSOR_SPLIT = auto()  # three TF32 products for one
    TENSOR_3XFP16 = auto()
    TENSOR_64 = auto()

    @staticmethod
    def fma(dtype: DType) -> Unit:
        return Unit.FMA_64 if dtype == FLOAT64 else Unit.FMA


class Family(FusionRule):
    """The kernels for some `ops`, from their lowering to their cost. The defaults suit a map."""

    ops: ClassVar[tuple[type[Op], ...]]
    needs_launch: ClassVar[str | None] = None  # why it cannot be a stage of a persistent kernel

    def rewrite(self, computation: Computation, options: LoweringOptions) -> Computation:
        """Reshape the graph around the family's ops. Later families lower what this leaves."""
        return computation

    def lower(self, op: Any, operands: Sequence[Value], options: LoweringOptions) -> Value | None:
        """Return the form that one op's kernel takes, now that its operands are final, or None."""
        return None

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        """Yield the config predicted to be fastest, and then any others that give its bits."""
        raise NotImplementedError

    def live_work(self, fusion: Fusion, facts: Liveness) -> Mapping[str, Limits]:
        """Return limits on the axes along which the kernel can skip what padding makes dead."""
        return {}

    def stage_options(self, fusion: Fusion, budget: StageBudget) -> Iterator[StageOption]:
        """Yield the ways to be a stage of a persistent kernel. By default every load is awaited."""
        config = next(self.configs(fusion, replace(budget.card, multiprocessors=budget.blocks)))
        visits = ceil_div(fusion.group.elements, config.tiles * THREADS)
        longest = max(fusion.dag[node].type.count for node in fusion.reads) // config.tiles
        yield StageOption(config, (2 + visits + longest / THREADS) * budget.load_cycles, 0)

    def seconds(self, fusion: Fusion, speed: Speed) -> float:
        """Predict the kernel's time by a roofline: its arithmetic or its memory traffic."""
        return max(self.compute_seconds(fusion, speed), self.bytes_moved(fusion) / speed.bandwidth)

    def compute_seconds(self, fusion: Fusion, speed: Speed) -> float:
        nodes, elements = map(fusion.dag.__getitem__, fusion.nodes), fusion.group.elements
        return sum(x.op.cost * min(x.type.count, elements) for x in nodes) / speed.instructions

    def bytes_moved(self, fusion: Fusion) -> int:
        """Count each buffer once. Of a table, a gather or a scatter touches only its own rows."""
        types = (fusion.dag[node].type for node in fusion.reads + fusion.writes)
        if fusion.leader.is_contraction or fusion.leader.takes_buffers:
            return sum(x.nbytes for x in types if not isinstance(x, TupleType))
        return sum(min(x.count, fusion.group.elements) * x.dtype.itemsize for x in types)

    def multiply_adds(self, fusion: Fusion) -> Iterator[tuple[Unit, int]]:
        """Yield the multiply-adds of the fusion's products, for its FLOP count."""
        return iter(())
