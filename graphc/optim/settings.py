"""Checking the numbers that optimizers and schedules are given."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from graphc.errors import Error


def checked_number(name: str, number: Any, below: float = math.inf) -> float:
    if isinstance(number, bool) or not isinstance(number, Real) or not 0 <= float(number) < below:
        limit = "" if below == math.inf else f" and below {below}"
        raise Error(f"{name} must be a number, at least 0{limit}, not {number!r}")
    return float(number)
