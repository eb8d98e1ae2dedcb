"""Learning-rate schedules, with optax's names and arguments. Steps count from 0."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.arguments import typed
from graphc.ir.types import as_count
from graphc.model.compiling import compile
from graphc.model.graph import Graph
from graphc.ops.core import Value
from graphc.ops.elementwise import clip, cos
from graphc.ops.passing import where
from graphc.ops.reduce import wide_float
from graphc.optim.settings import checked_number


@dataclass(frozen=True)
class RateSchedule:
    """A function from the step to a rate: of a value in a graph, or for a look, of numbers."""

    formula: Callable[..., Value]  # no closure, so that it can be pickled
    arguments: tuple[Any, ...]

    def __call__(self, step: Any) -> Any:
        if isinstance(step, Value):
            return self.formula(wide_float(step), *self.arguments)
        return compile(self(Graph().constant(step, dtypes.FLOAT64)), on="cpu")().numpy()[()]


def linear_schedule(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> RateSchedule:
    """Go from one rate to another in a straight line, and stay there. From 0, it is a warm-up.

    >>> graphc.optim.linear_schedule(0, 1, 4)([0, 1, 4, 9]).tolist()
    [0.0, 0.25, 1.0, 1.0]
    """
    rates = checked_number("init_value", init_value), checked_number("end_value", end_value)
    steps = as_count(transition_steps, "transition_steps")
    return RateSchedule(_linear, (*rates, steps, as_count(transition_begin, "transition_begin", 0)))


def cosine_decay_schedule(init_value: float, decay_steps: int, alpha: float = 0.0) -> RateSchedule:
    """Fall along half a cosine to `alpha` times the rate, and stay there."""
    start, share = checked_number("init_value", init_value), checked_number("alpha", alpha)
    return RateSchedule(_cosine, (start, share * start, as_count(decay_steps, "decay_steps")))


def warmup_cosine_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    decay_steps: int,
    end_value: float = 0.0,
) -> RateSchedule:
    """Rise in a straight line, then fall along half a cosine. `decay_steps` counts both parts.

    >>> graphc.optim.warmup_cosine_decay_schedule(0, 1, 2, 6)([1, 2, 4, 6]).tolist()
    [0.5, 1.0, 0.5, 0.0]
    """
    rates = checked_number("peak_value", peak_value), checked_number("end_value", end_value)
    warmup = as_count(warmup_steps, "warmup_steps", least=0)
    steps = as_count(decay_steps, "decay_steps, which includes the warm-up,", least=warmup + 1)
    rise = linear_schedule(init_value, peak_value, max(warmup, 1))
    return join_schedules([rise, RateSchedule(_cosine, (*rates, steps - warmup))], [warmup])


def exponential_decay(
    init_value: float, transition_steps: int, decay_rate: float, *, staircase: bool = False
) -> RateSchedule:
    """Multiply the rate by `decay_rate` every `transition_steps`: smoothly, or as a `staircase`."""
    start, rate = checked_number("init_value", init_value), checked_number("decay_rate", decay_rate)
    steps = as_count(transition_steps, "transition_steps")
    return RateSchedule(_exponential, (start, rate, steps, bool(staircase)))


@typed
def piecewise_constant_schedule(
    init_value: float, boundaries_and_scales: Mapping[int, float]
) -> RateSchedule:
    """Multiply the rate by each scale, from the step that is its key on.

    >>> graphc.optim.piecewise_constant_schedule(8, {2: 0.5, 3: 0.25})([1, 2, 3]).tolist()
    [8.0, 4.0, 1.0]
    """
    scales = {as_count(step, "a boundary", 0): x for step, x in boundaries_and_scales.items()}
    rates = [checked_number("init_value", init_value)]
    for step in sorted(scales):
        rates.append(rates[-1] * checked_number("a scale", scales[step]))
    return join_schedules([linear_schedule(rate, rate, 1) for rate in rates], sorted(scales))


@typed
def join_schedules(
    schedules: Sequence[Callable[[Value], Any]], boundaries: Sequence[int]
) -> RateSchedule:
    """Follow one schedule after another. Each starts from its own step 0, at its boundary."""
    starts = [as_count(step, "a boundary", least=0) for step in boundaries]
    if len(schedules) != len(starts) + 1 or not all(map(callable, schedules)):
        raise Error(f"{len(starts)} boundaries need {len(starts) + 1} schedules")
    if starts != sorted(starts):
        raise Error(f"the boundaries must be in order, not {starts}")
    return RateSchedule(_joined, (tuple(schedules), tuple(starts)))


def _linear(step: Value, start: float, end: float, steps: int, begin: int) -> Value:
    return start + (end - start) * clip((step - begin) / steps, 0, 1)


def _cosine(step: Value, start: float, end: float, steps: int) -> Value:
    return end + (start - end) * (1 + cos(math.pi * clip(step / steps, 0, 1))) / 2


def _exponential(step: Value, start: float, rate: float, steps: int, staircase: bool) -> Value:
    return start * rate ** (step // steps if staircase else step / steps)


def _joined(step: Value, schedules: Sequence[Any], starts: Sequence[int]) -> Value:
    rate = schedules[0](step)
    for schedule, start in zip(schedules[1:], starts, strict=True):
        rate = where(step < start, rate, schedule(step - start))
    return rate


SCHEDULES: dict[str, Callable[..., RateSchedule]] = {
    "linear_schedule": linear_schedule,
    "cosine_decay_schedule": cosine_decay_schedule,
    "warmup_cosine_decay_schedule": warmup_cosine_decay_schedule,
    "exponential_decay": exponential_decay,
    "piecewise_constant_schedule": piecewise_constant_schedule,
    "join_schedules": join_schedules,
}
