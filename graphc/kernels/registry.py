"""The kernel families, and lowering a computation through them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphc.card import Card
from graphc.fusion.fusion import Fusion
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.kernels.attention.family import AttentionFamily, SplitKvFamily
from graphc.kernels.collective import CollectiveFamily
from graphc.kernels.config import KernelConfig
from graphc.kernels.conv.family import ConvFamily
from graphc.kernels.custom.family import CustomFamily
from graphc.kernels.depthwise.family import DepthwiseFamily
from graphc.kernels.family import Family, LoweringOptions
from graphc.kernels.gemm.family import GemmFamily
from graphc.kernels.gemm.skinny.family import SkinnyFamily
from graphc.kernels.pointwise.family import PointwiseFamily
from graphc.kernels.reduce.family import ReduceFamily
from graphc.kernels.scatter.family import ScatterFamily
from graphc.kernels.sort.family import SortFamily
from graphc.ops.core import Builder, Value
from graphc.passes.rewrite import CseBuilder, rewrite
from graphc.passes.simplify import simplify

# In the order of their rewrites. Each may leave ops for those after it.
FAMILIES: list[Family] = [
    ScatterFamily(),
    SortFamily(),
    ConvFamily(),
    DepthwiseFamily(),
    AttentionFamily(),
    SplitKvFamily(),
    GemmFamily(),
    SkinnyFamily(),
    ReduceFamily(),
    CustomFamily(),
    CollectiveFamily(),
    PointwiseFamily(),
]
_by_class = {kind: family for family in FAMILIES for kind in family.ops}


def register(family: Family) -> None:
    """Add a family whose ops are made by a later stage of the compiler, as loops are."""
    _by_class.update(dict.fromkeys(family.ops, family))


def family_of(op: Op) -> Family:
    if (kind := type(op)) not in _by_class:
        _by_class[kind] = next(_by_class[base] for base in kind.__mro__ if base in _by_class)
    return _by_class[kind]


def lower(computation: Computation, options: LoweringOptions) -> Computation:
    """Leave only ops that have kernels. An operand that several prepare alike is prepared once."""

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        return family_of(op).lower(op, operands, options)

    for family in FAMILIES:
        computation = family.rewrite(computation, options)
    if options.is_staged:
        return simplify(computation, rule)
    return rewrite(computation, rule, into=CseBuilder()).finish()


def choose_config(fusion: Fusion, card: Card, tuned: Mapping[str, str] | None) -> KernelConfig:
    """Return the config that autotuning has named in `tuned`, or else the predicted best."""
    configs = family_of(fusion.leader).configs(fusion, card)
    best = next(configs)
    name = tuned.get(fusion.fingerprint) if tuned is not None and best.tuning_name else None
    return next((x for x in configs if x.tuning_name == name), best) if name else best
