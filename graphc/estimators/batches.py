"""Feeding host arrays to a program in batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir.host import as_numbers
from graphc.ir.site import user_line
from graphc.ir.types import as_integer
from graphc.model.program import Program
from graphc.training.data.dataset import count_rows


def checked_count(number: Any, what: str, least: int = 1) -> int:
    if as_integer(number, what) < least:
        raise Error(f"{user_line()}: {what} must be at least {least}, not {number}")
    return int(number)


def batches(arrays: Mapping[str, Any], size: int) -> Iterator[dict[str, np.ndarray]]:
    """Yield batches of `size` rows, the last perhaps short. No rows give one empty batch."""
    columns = {name: np.atleast_1d(as_numbers(data)) for name, data in arrays.items()}
    rows = count_rows(columns, user_line())
    for start in range(0, max(rows, 1), checked_count(size, "batch")):
        yield {name: column[start : start + size] for name, column in columns.items()}


def in_batches(program: Program, arrays: Mapping[str, Any], size: int) -> np.ndarray:
    """Return a program's one output for all rows, copying back a batch while the next runs."""
    results: list[Any] = []
    for batch in batches(arrays, size):
        results.append(program(batch))
        results[-2:-1] = map(np.asarray, results[-2:-1])
    return np.concatenate(results)
