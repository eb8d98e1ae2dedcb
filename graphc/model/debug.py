"""A program's debug mode: a call that returns or stores a NaN is undone, and explained."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from graphc.errors import Error
from graphc.ir.dag import Computation
from graphc.ir.state import FAULT_FLAG
from graphc.model.nans import first_nan, has_nan
from graphc.model.store import Store
from graphc.passes.simplify import expand_composites
from graphc.passes.specialize import Setting
from graphc.pipeline import optimize
from graphc.runtime.array import Array
from graphc.schedule.plan import Plan

_UNDONE = "The call's updates were not applied."


class NanFound(Error):
    pass


def watched(
    run: Callable[[], list[Array]],
    plan: Plan,
    computation: Computation,
    setting: Setting,
    inputs: Mapping[str, Array | np.ndarray],
    store: Store,
) -> list[Array]:
    """`run` has the usual kernels, so a call without a NaN gives the usual bits."""
    before = {name: store.read(name).numpy() for name in plan.updated - {FAULT_FLAG}}
    results = run()
    spoiled = [f"output {n}" for n, each in enumerate(results) if has_nan(each.numpy())]
    spoiled += [repr(name) for name in sorted(before) if has_nan(store.read(name).numpy())]
    if not spoiled:
        return results
    for name, data in before.items():
        store.write(name, data)
    plain = Setting(setting.sizes, setting.training, setting.precision)
    computation = expand_composites(optimize(computation, plain, 1).computation)
    supplied = {name: store.read(name).numpy() for name in {*plan.states, FAULT_FLAG}}
    supplied |= {name: np.asarray(data) for name, data in inputs.items()}
    problem = first_nan(computation, supplied) or (
        f"{spoiled[0]} has a NaN, but none when NumPy computes it node by node."
        " A value may lie at the edge of an overflow, or of a function's domain."
    )
    raise NanFound(f"{problem}\n{_UNDONE}" if before else problem)
