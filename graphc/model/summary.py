"""The reprs of graphs and programs: a title, and tables of values that fit on one screen."""

from __future__ import annotations

from collections.abc import Iterable

from graphc.ops.core import Value

_MOST_ROWS = 8  # of one table


def summary(title: str, **tables: Iterable[tuple[str, Value]]) -> str:
    """Return `title`, and below it the name and type of each table's values."""
    lines = [title]
    for heading, table in tables.items():
        rows = [f"{name}: {value.type}" for name, value in table]
        if len(rows) > _MOST_ROWS:
            head, tail = rows[: _MOST_ROWS - 3], rows[-2:]
            rows = [*head, f"... {len(rows) - len(head) - len(tail):,} more", *tail]
        lines += [f"  {'' if number else heading:9}{row}" for number, row in enumerate(rows)]
    return "\n".join(lines)
