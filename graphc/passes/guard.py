"""Keeping faults away from the params: an index out of range, or a loop that was interrupted.

The checks are ordinary nodes, so they fuse like any others and work alike on every device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ir.state import FAULT_FLAG, stable_key
from graphc.ops import reduce
from graphc.ops.branching import condition_of, exits_early
from graphc.ops.core import Builder, Value
from graphc.ops.creation import State
from graphc.ops.dynamic import masked_steps
from graphc.ops.indexing import CheckedIndex, Scatter
from graphc.ops.passing import where
from graphc.ops.scan import ENDLESS, Scan, ScanParts
from graphc.passes.rewrite import Replacement, compiler_site, rewrite, rewrite_nodes
from graphc.passes.row_updates import as_scatter_rows, row_updates

FLAG_OUTPUTS = 2


class _Check(NamedTuple):
    checked: Value
    problem: str
    has_failed: Value


def guard_updates(computation: Computation) -> tuple[Computation, dict[int, str]]:
    """Return the guarded computation, and the message for each code that its fault flag can take.

    If there are any, every update holds only while the flag is zero, and the flag is appended to
    the outputs twice: once to travel with the results, and once for the host to poll.
    """
    ops = (computation.dag[node].op for node in computation.live_nodes())
    if not any(isinstance(op, CheckedIndex) or _is_endless(op) for op in ops):
        return computation, {}
    checks: list[_Check] = []

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Replacement:
        if isinstance(op, CheckedIndex):
            (index,) = operands
            with graph.building(site):
                has_failed = reduce.any((index < op.lowest) | (index >= op.size))
            problem = f"an index is out of range: {op.valid}"
            checks.append(_Check(graph.apply(op, index), problem, has_failed))
            return checks[-1].checked
        if isinstance(op, Scan):
            loop = ScanParts.of(graph, op, operands)
            return (_report_by_carries if exits_early(loop) else _report_by_ys)(loop, checks)
        return None

    site = compiler_site("fault flag")
    draft = rewrite(computation, rule)
    graph, messages = draft.graph, dict[int, str]()
    with graph.building(site):
        flag = graph.apply(State(FAULT_FLAG, (), dtypes.INT32))
        for number, (checked, problem, has_failed) in enumerate(checks):
            # The flag outlives the call, so codes must differ between a graph's programs.
            code = stable_key(number, f"{checked.site.label}/{checked.op}") % (2**31 - 1) + 1
            messages[code] = f"{checked.site}: {problem}"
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


def _is_endless(op: Op) -> bool:
    return isinstance(op, Scan) and op.length == ENDLESS


def _inside(loop: ScanParts, checks: Sequence[_Check]) -> list[int]:
    body = set(loop.body())
    return [
        n for n, x in enumerate(checks) if x.checked in body and loop.loop in x.has_failed.loops
    ]


def _report_by_ys(loop: ScanParts, checks: list[_Check]) -> Replacement:
    """Rebuild a scan with a further y for each check in its body, to bring its verdict out."""
    inside = _inside(loop, checks)
    loop.ys += [checks[number].has_failed for number in inside]
    results = loop.finish()
    for number, failures in zip(reversed(inside), reversed(results), strict=False):
        has_failed = reduce.any(masked_steps(failures, loop.count))
        checks[number] = checks[number]._replace(has_failed=has_failed)
    return results


def _report_by_carries(loop: ScanParts, checks: list[_Check]) -> Replacement:
    """Likewise for a while loop, in which a y would have to take every step."""
    inside, no = _inside(loop, checks), loop.graph.zeros((), dtypes.BOOL)
    loop.nexts += [loop.carry(no) | checks[number].has_failed for number in inside]
    is_endless, goes_on = loop.length == ENDLESS, condition_of(loop)
    if is_endless and goes_on is not None:
        loop.carry(no)
        loop.nexts.append(reduce.any(goes_on))
    results, verdicts = loop.finish_with(len(inside) + is_endless)
    for number, verdict in zip(inside, verdicts, strict=False):
        checks[number] = checks[number]._replace(has_failed=verdict)
    if is_endless:
        problem = f"the loop was interrupted, or has taken {ENDLESS:,} steps"
        checks.append(_Check(results[0].operands[0], problem, verdicts[-1]))
    return results
