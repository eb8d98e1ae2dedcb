"""Binding what is known only at a call, and dropping the hints once they have served."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from graphc.ir import dims
from graphc.ir.dag import Computation
from graphc.ir.dims import Size
from graphc.ir.op import Op
from graphc.ir.sharding import Sharding
from graphc.ops.collective import Shard
from graphc.ops.core import Builder, Value
from graphc.ops.creation import IsTraining, Like, State
from graphc.ops.quantization import Quantized
from graphc.ops.random import Uniform
from graphc.passes.rewrite import rewrite
from graphc.passes.simplify import simplify
from graphc.patterns.recognize import recognized

BATCH = "batch"  # the size that parallel="data" splits
STEPS = "steps"  # users' name for `program.loop`'s steps, unless the graph has such a size
LOOP_STEPS = "steps of the loop"  # a plan's name for them, which no size of a model can have


@dataclass(frozen=True)
class Repetition:
    """The steps of a `program.loop`. The `stacked` inputs have a slice for each."""

    steps: int
    stacked: frozenset[str]
    is_dynamic: bool = False  # then `steps` is a bound, and each call gives their number

    @property
    def count(self) -> Size | None:
        return dims.bounded(LOOP_STEPS, self.steps) if self.is_dynamic else None


@dataclass(frozen=True)
class Setting:
    """All that a plan depends on, besides the graph and the hardware."""

    sizes: Mapping[str, int]
    training: bool = False
    precision: str = "float32"
    pins: Mapping[str, int] = field(default_factory=dict)  # the model's context names, bound
    repetition: Repetition | None = None
    is_sharded: bool = False
    splits_batch: bool = False
    fully_sharded: frozenset[str] = frozenset()  # the params that no context holds whole
    given: Mapping[str, Sharding] = field(default_factory=dict)  # inputs that come sharded
    axes: Mapping[str, int | None] = field(default_factory=dict)  # asked for, of inputs and params
    delivered: Sequence[Sharding] | None = None  # each output's sharding, among processes
    rank: int | None = None  # among processes, the one that the plan is for
    runs_once: bool = False  # so that no work is worth keeping for another call
    bounds: Mapping[str, int] = field(default_factory=dict)  # of the sizes that are not in `sizes`
    is_batch_invariant: bool = False

    def alone(self, sizes: Mapping[str, int], repetition: Repetition | None = None) -> Setting:
        """Return the setting with the same arithmetic, for one context."""
        options = self.training, self.precision
        return Setting(
            sizes, *options, repetition=repetition, is_batch_invariant=self.is_batch_invariant
        )

    @property
    def named_sizes(self) -> dict[str, Size]:
        """What stands in the place of each name."""
        return {**self.sizes, **{x: dims.bounded(x, most) for x, most in self.bounds.items()}}


def specialize(computation: Computation, setting: Setting) -> Computation:
    """Bind named sizes and `training`. Types are inferred afresh, to catch sizes that misfit.

    Compositions are recognized here, since they are still as their gradients saw them.
    """
    sizes = setting.named_sizes

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value:
        if isinstance(op, IsTraining):
            return graph.constant(setting.training)
        if isinstance(op, Quantized):
            return op.from_parts(
                *(graph.apply(State(k, x.shape, x.dtype)) for k, x in op.parts.items())
            )
        value = graph.apply(op.bound(sizes), *operands)
        if op.is_macro:
            return value.op.expanded(*operands)
        # Other values take their split from the inputs, and random ones have none to follow.
        if setting.splits_batch and isinstance(op, Uniform) and BATCH in op.shape:
            return graph.apply(Shard(op.shape.index(BATCH), is_firm=False), value)
        faster = recognized(value)
        return value if faster is None else faster

    return rewrite(computation, rule, pins=setting.pins).finish()


def drop_hints(computation: Computation) -> Computation:
    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if isinstance(op, Like):
            return graph.apply(op.as_full(operands[0].type))
        return operands[0] if op.is_hint else None

    return simplify(computation, rule)
