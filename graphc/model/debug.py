"""A program's debug mode: a call that returns or stores a NaN is undone, and explained."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from graphc.errors import Error
from graphc.ir.state import FAULT_FLAG
from graphc.model.nans import first_nan, has_nan
from graphc.model.runner import Runner, slices
from graphc.model.signature import Inputs
from graphc.passes.simplify import expand_composites
from graphc.passes.specialize import Repetition
from graphc.pipeline import optimize
from graphc.runtime.array import Array
from graphc.runtime.stacking import stacked

_UNDONE = "The call's updates were not applied."


class NanFound(Error):
    """A call in debug mode has made a NaN."""


class DebugRunner(Runner):
    """Looks for NaNs after every call. It has the usual kernels, and so gives the usual bits."""

    _repeats_calls = False

    def run(self, inputs: Inputs, repetition: Repetition | None = None) -> list[Array]:
        if repetition:
            return super().run(inputs, repetition)
        with (store := self._store).lock:
            plan = self.plan_of(inputs)
            before = {name: store.read(name).numpy() for name in plan.updated if name != FAULT_FLAG}
            results = super().run(inputs)
            spoiled = [f"output {n}" for n, each in enumerate(results) if has_nan(each.numpy())]
            spoiled += [repr(name) for name in sorted(before) if has_nan(store.read(name).numpy())]
            if not spoiled:
                return results
            for name, data in before.items():
                store.write(name, data)
            problem = self._first_nan(inputs, plan.state_names) or (
                f"{spoiled[0]} has a NaN, but none when NumPy computes it node by node."
                " A value may lie at the edge of an overflow, or of a function's domain."
            )
        raise NanFound(f"{problem}\n{_UNDONE}" if before else problem)

    def loop(self, inputs: Inputs, repetition: Repetition) -> list[Array]:
        """Make each step a call of its own."""
        if repetition.steps == 0:
            return self.run(inputs, repetition)
        with self._store.lock:
            steps = (slices(inputs, repetition, step) for step in range(repetition.steps))
            return stacked(map(self.run, steps), repetition.steps)

    def _first_nan(self, inputs: Inputs, states: Iterable[str]) -> Error | None:
        """Repeat a call node by node in NumPy, and describe the first node that makes a NaN."""
        sizes = self._signature.sizes_of({name: x.shape for name, x in inputs.items()})
        plain = self._setting.alone(sizes)
        computation = expand_composites(optimize(self._signature.computation, plain, 1).computation)
        supplied = {name: self._store.read(name).numpy() for name in {*states, FAULT_FLAG}}
        return first_nan(computation, supplied | {x: np.asarray(inputs[x]) for x in inputs})
