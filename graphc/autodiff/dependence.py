"""Finding the values that depend on others, through the carries of scans too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from graphc.ops.core import Value
from graphc.ops.scan import Carry, Scan
from graphc.ops.tuples import GetTupleElement


def dependents(
    seeds: Iterable[Value], values: Sequence[Value], operands_of: Callable[[Value], list[Value]]
) -> set[Value]:
    """Return the `seeds` and those `values` that depend on them, in any number of steps."""
    scans = defaultdict(list)  # by loop. A gradient's copy of an inner scan shares its carries
    for value in values:
        if isinstance(op := value.op, Scan):
            scans[op.loop].append(value)

    def sources(value: Value) -> list[Value]:
        operands = operands_of(value)
        match value.op:
            case Carry(loop, number):
                return [x for scan in scans[loop] for x in sources_of_result(scan, number)]
            case GetTupleElement(number) if operands and isinstance(operands[0].op, Scan):
                return sources_of_result(operands[0], number)
        return operands

    users = defaultdict(list)
    for value in values:
        for source in sources(value):
            users[source].append(value)
    pending = list(found := set(seeds))
    while pending:
        fresh = {user for user in users[pending.pop()] if user not in found}
        found |= fresh
        pending += fresh
    return found


def sources_of_result(scan: Value, number: int) -> list[Value]:
    """List what a scan's result is made of: a carry's first and next values, or a step's y."""
    op, operands = scan.op, scan.operands
    assert isinstance(op, Scan)
    made = operands[op.carries + number]
    return [operands[number], made] if number < op.carries else [made]
