"""Keeping an index that is out of range away from the params.

The checks are ordinary nodes, so they fuse like any others and work alike on every device.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ir.state import FAULT_FLAG, stable_key
from graphc.ops import reduce
from graphc.ops.core import Builder, Value
from graphc.ops.creation import State
from graphc.ops.dynamic import masked_steps
from graphc.ops.indexing import CheckedIndex, Scatter
from graphc.ops.passing import where
from graphc.ops.scan import Scan, ScanParts
from graphc.passes.rewrite import compiler_site, rewrite, rewrite_nodes
from graphc.passes.row_updates import as_scatter_rows, row_updates

FLAG_OUTPUTS = 2


def guard_updates(computation: Computation) -> tuple[Computation, dict[int, str]]:
    """Return the guarded computation, and the message for each code that its fault flag can take.

    If there are any, every update holds only while the flag is zero, and the flag is appended to
    the outputs twice: once to travel with the results, and once for the host to poll.
    """
    if not computation.has(CheckedIndex):
        return computation, {}
    checks: list[tuple[Value, Value]] = []  # each check, and whether it has failed

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if isinstance(op, CheckedIndex):
            (index,) = operands
            with graph.building(site):
                has_failed = reduce.any((index < op.lowest) | (index >= op.size))
            checks.append((graph.apply(op, index), has_failed))
            return checks[-1][0]
        if isinstance(op, Scan):
            return _report_from(ScanParts.of(graph, op, operands), checks)
        return None

    site = compiler_site("fault flag")
    draft = rewrite(computation, rule)
    graph, messages = draft.graph, dict[int, str]()
    with graph.building(site):
        flag = graph.apply(State(FAULT_FLAG, (), dtypes.INT32))
        for number, (check, has_failed) in enumerate(checks):
            op = check.op
            assert isinstance(op, CheckedIndex)
            # The flag outlives the call, so codes must differ between a graph's programs.
            code = stable_key(number, f"{check.site.label}/{op}") % (2**31 - 1) + 1
            messages[code] = f"{check.site}: an index is out of range: {op.valid}"
            flag = where((flag == 0) & has_failed, code, flag)
        is_clear = flag == 0
    early = set(graph.dag.needed_by([flag.node]))
    scatters = {name: x for name, x in row_updates(draft.finish()).items() if x not in early}
    for name, new in draft.updates.items():
        if name not in scatters:
            with graph.building(new.site):
                old = graph.apply(State(name, new.shape, new.dtype))
                draft.updates[name] = where(is_clear, new, old)
    draft.updates[FAULT_FLAG] = flag
    draft.outputs += [flag] * FLAG_OUTPUTS
    return _hold_back_rows(draft.finish(), set(scatters.values()), is_clear.node), messages


def _hold_back_rows(computation: Computation, scatters: set[int], is_clear: int) -> Computation:
    """Guard row updates by leaving no row live, since a select of whole tables costs their size."""
    dag, clear = computation.dag, list[Value]()

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Value | None:
        op = dag[node].op
        if node == is_clear:
            clear.append(graph.apply(op, *operands))
            return clear[0]
        if node not in scatters:
            return None
        put = (
            as_scatter_rows(op, *operands)
            if isinstance(op, Scatter)
            else graph.apply(op, *operands)
        )
        table, ids, live, rows = put.operands
        return graph.apply(put.op, table, ids, live & clear[0], rows)

    return rewrite_nodes(computation, rule, first=[is_clear]).finish() if scatters else computation


def _report_from(loop: ScanParts, checks: list[tuple[Value, Value]]) -> Value:
    """Rebuild a scan with a further y for each check in its body, to bring its verdict out."""
    body = set(loop.body())
    inside = [
        n for n, (check, failed) in enumerate(checks) if check in body and loop.loop in failed.loops
    ]
    loop.ys += [checks[number][1] for number in inside]
    results = loop.finish()
    for number, failures in zip(reversed(inside), reversed(results), strict=False):
        checks[number] = checks[number][0], reduce.any(masked_steps(failures, loop.count))
    return results[0].operands[0]
