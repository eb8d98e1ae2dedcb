"""Printing the values that a call has kept for `printed`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphc.passes.printing import Printout
from graphc.runtime.array import Array


def without_printed(printouts: Sequence[Printout], results: list[Array]) -> list[Array]:
    """Wait for the results that are to be printed, and print them. Return the others."""
    if not printouts:
        return results
    count = len(results) - 2 * len(printouts)
    for line in _lines_of(printouts, [each.numpy() for each in results[count:]]):
        print(line)
    return results[:count]


def _lines_of(printouts: Sequence[Printout], outputs: Sequence[np.ndarray]) -> Iterator[str]:
    """Yield what a call prints, in the order of its steps. `program.loop` stacks once more."""
    lines: list[tuple[Any, str]] = []
    for (label, node, scans), values, prints in zip(
        printouts, outputs[::2], outputs[1::2], strict=True
    ):
        loops = [(-1, False)] * (prints.ndim - len(scans)) + list(scans)
        for index in np.argwhere(prints).tolist():
            steps = [
                (x, -n if is_reverse else n)
                for (x, is_reverse), n in zip(loops, index, strict=True)
            ]
            lines.append(([*steps, (node, 0)], f"{label}{index or ''}: {values[tuple(index)]!s}"))
    return (text for _, text in sorted(lines))
