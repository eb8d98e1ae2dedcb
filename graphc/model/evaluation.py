"""`value.eval`: one call on a store of its own, so that the graph's state stays as it is."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from graphc.ir.dag import Computation
from graphc.ir.state import FAULT_FLAG
from graphc.model.printing import without_printed
from graphc.model.runner import Runner
from graphc.model.signature import Signature, check_not_escaped
from graphc.model.store import Store
from graphc.ops.core import Value
from graphc.passes.printing import with_printouts
from graphc.passes.specialize import Setting
from graphc.runtime import registry
from graphc.runtime.array import Array
from graphc.runtime.interrupts import entry_point


@entry_point
def evaluate(value: Value, given: Mapping[str, Any], store: Store) -> Array:
    """Compute `value` from the state in `store`, on the first context that last used it."""
    check_not_escaped([value])
    computation, printouts = with_printouts(Computation(value.graph.dag, (value.node,), {}))
    signature = Signature(value.graph, computation)
    inputs, context = signature.accept(given), registry.contexts(store.home)[0]
    with (
        closing(Store(dict(store.variables))) as own,
        closing(Runner(signature, Setting({}, runs_once=True), [context], own)) as runner,
    ):
        plan = runner.plan_of(inputs)
        with store.lock:
            for name in (name for name in plan.state_names if name != FAULT_FLAG):
                state = store.read(name).to(context)
                if name in plan.updated:
                    own.write(name, state)
                else:
                    own.take(name, state[()], context)  # a view, since params may fill the card
        return without_printed(printouts, runner.run(inputs))[0].sync()
