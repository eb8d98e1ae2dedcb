"""`graphc.profile`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphc.artifact import Use
from graphc.errors import Error
from graphc.ir.site import user_line
from graphc.model.call import explained, spread_of
from graphc.model.dynamic import TrueSizes
from graphc.model.program import Program
from graphc.model.signature import Inputs
from graphc.model.store import Store
from graphc.runtime.array import buffers_for
from graphc.runtime.context import Buffer, Context, NoRoom, SizesBuffer
from graphc.runtime.executor import Executable
from graphc.runtime.interrupts import entry_point
from graphc.runtime.padding import padded_buffers
from graphc.runtime.timing import time_plan
from graphc.runtime.worker import Worker
from graphc.schedule.plan import Plan
from graphc.views.ceilings import Ceilings
from graphc.views.report import Profile


@entry_point
def profile(
    program: Program, mapping: Mapping[str, Any] | None = None, /, **inputs: Any
) -> Profile:
    """Measure each kernel of a call with these inputs; or with an extra first axis, of `loop`.

    It works on a copy of the state that the program updates, so no param changes.
    """
    if not isinstance(program, Program):
        raise Error(f"{user_line()}: profile takes a program, which graphc.compile makes")
    plan, accepted, true = program.plan_of(mapping, inputs)
    contexts = program.contexts[: len(plan.targets)]
    try:
        regions = _own_regions(plan, contexts, accepted, program.graph.store, true)
        timing = Worker("profiling").shielded(functools.partial(time_plan, plan, contexts, regions))
        _check(plan, regions)
    except NoRoom as lack:
        raise explained(lack, plan, contexts) from None
    del regions
    for context in contexts:
        context.trim()
    return Profile(plan, timing, list(map(Ceilings.of, contexts)))


def _own_regions(
    plan: Plan,
    contexts: Sequence[Context],
    inputs: Inputs,
    store: Store,
    true: TrueSizes | None = None,
) -> list[Buffer]:
    supplied: dict[int | None, Buffer] = {}
    with store.lock:
        for name, binding in plan.inputs.items():
            extents, spread = true.inputs[name] if true else {}, spread_of(binding, contexts)
            supplied |= zip(
                binding.regions, padded_buffers(inputs[name], extents, spread), strict=True
            )
        for name, binding in plan.states.items():
            spread = spread_of(binding, contexts)
            buffers = buffers_for(store.read(name), spread, copy=name in plan.updated)
            supplied |= zip(binding.regions, buffers, strict=True)
    for number, region in enumerate(plan.regions):
        if true and region.use is Use.SIZES:
            memory = contexts[region.context].allocate(region.nbytes)
            supplied[number] = SizesBuffer(memory, plan.sizes.evaluate(true.sizes)).fill()
    if transform := plan.transform:
        regions = _own_regions(transform, contexts, {}, store)
        Executable(transform, contexts).run(regions)
        outputs = (regions[each.regions[0] or 0] for each in transform.outputs)
        supplied |= zip(plan.transformed, outputs, strict=True)
    for number, data in plan.constants.items():
        supplied[number] = contexts[plan.regions[number].context].upload(data)
    return [
        supplied.get(number) or contexts[region.context].allocate(region.nbytes)
        for number, region in enumerate(plan.regions)
    ]


def _check(plan: Plan, regions: Sequence[Buffer]) -> None:
    """Raise if kernels failed or skipped their updates, since their times would mean nothing."""
    for buffer in regions:
        if buffer.failures:
            raise Error(*buffer.failures[0].args)
    if plan.faults:
        flag = regions[plan.flags[0].regions[0] or 0]
        if code := int(flag.context.download(flag).view(np.int32)[0]):
            raise Error(plan.faults[code])
