"""The errors that bad input can cause."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that bad input can cause."""


def unknown(what: str, name: object, known: Iterable[object]) -> Error:
    """Return an error for a name that does not exist, suggesting the nearest one that does."""
    choices = [str(choice) for choice in known]
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    if nearest:
        hint = f"; did you mean {nearest[0]!r}?"
    elif 0 < len(choices) <= 16:
        hint = f"; the choices are {', '.join(choices)}"
    else:
        hint = ""
    return Error(f"unknown {what} {name!r}{hint}")


def byte_count(nbytes: int) -> str:
    """Return a size as people read it, such as '3.1 MiB'."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.1f} {unit}"
    return f"{nbytes} B"
