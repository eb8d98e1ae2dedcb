"""Keeping an index that is out of range away from the params.

The checks are ordinary nodes, so they fuse like any others and work alike on every device.
"""

from __future__ import annotations

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.state import FAULT_FLAG, stable_key
from graphc.ops import reduce
from graphc.ops.creation import State
from graphc.ops.indexing import CheckedIndex
from graphc.ops.passing import where
from graphc.passes.rewrite import compiler_site, rewrite

FLAG_OUTPUTS = 2


def guard_updates(computation: Computation) -> tuple[Computation, dict[int, str]]:
    """The guarded computation, and the message for each code that its fault flag can take.

    If there are any, every update holds only while the flag is zero, and the flag is appended to
    the outputs twice: once to travel with the results, and once for the host to poll.
    """
    dag = computation.dag
    if not any(isinstance(dag[node].op, CheckedIndex) for node in computation.live_nodes()):
        return computation, {}
    draft = rewrite(computation)
    graph, messages = draft.graph, dict[int, str]()
    checks = [(value, value.op) for value in graph.values if isinstance(value.op, CheckedIndex)]
    with graph.building(compiler_site("fault flag")):
        flag = graph.apply(State(FAULT_FLAG, (), dtypes.INT32))
        for number, (check, op) in enumerate(checks):
            # The flag outlives the call, so codes must differ between a graph's programs.
            code = stable_key(number, f"{check.site.label}/{op}") % (2**31 - 1) + 1
            messages[code] = f"{check.site}: an index is out of range: {op.valid}"
            (index,) = check.operands
            has_failed = reduce.any((index < op.lowest) | (index >= op.size))
            flag = where((flag == 0) & has_failed, code, flag)
        is_clear = flag == 0
    for name, new in draft.updates.items():
        with graph.building(new.site):
            old = graph.apply(State(name, new.shape, new.dtype))
            draft.updates[name] = where(is_clear, new, old)
    draft.updates[FAULT_FLAG] = flag
    draft.outputs += [flag] * FLAG_OUTPUTS
    return draft.finish(), messages
