"""Parsing a table's cells: as numbers, however a spreadsheet spelled them, or as categories."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphc.errors import Error, unknown
from graphc.training.data.headers import MISSING
from graphc.training.data.names import folded, namesakes
from graphc.training.data.table import Column

_GROUPING = " \u00a0\u202f'’"  # of thousands, whichever the decimal mark is
_AMOUNT = r"^[-(\p{Sc}\pZ]*\d[\d.,\pZ]*[%)\p{Sc}]*$"
_OTHER_MARK = {".": ",", ",": "."}


def _spelling(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_GROUPING}]\d{{3}})+)"
    return rf"^(?i:[-+−]?({whole}([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|true|false)$"


def _is_number(cells: Any, mark: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, _spelling(mark)))


def has_numbers(column: Column) -> bool:
    """Whether any cell is a number, or a price or percentage: refused, and never a category."""
    if not column.is_text:
        return True
    pattern = "|".join([*map(_spelling, ".,"), _AMOUNT])
    some = (column.cells[:100], column.cells)  # the first few settle it for most columns
    return any(pc.any(pc.match_substring_regex(cells, pattern)).as_py() for cells in some)


def decimal_mark(columns: Sequence[Column], delimiter: str, preferred: str | None) -> str:
    """Infer a file's decimal mark. `preferred` decides if all its numbers are like 1,234."""
    columns = [column for column in columns if column.is_text]
    has_commas = any(pc.any(pc.match_substring(x.cells, ",")).as_py() for x in columns)
    if not has_commas and delimiter != ";" and preferred != ",":
        return "."
    telling: dict[str, tuple[Column, int]] = {}
    doubtful = None
    for column in columns:
        fits = {mark: _is_number(column.cells, mark) for mark in ".,"}
        for mark, other in _OTHER_MARK.items():
            if (only := fits[mark] & ~fits[other]).any():
                telling.setdefault(mark, (column, int(only.argmax())))
        is_marked = np.asarray(pc.match_substring_regex(column.cells, "[.,]"))
        if doubtful is None and (both := is_marked & fits["."] & fits[","]).any():
            doubtful = column, int(both.argmax())
    if len(telling) > 1:
        (column, index), (second, at) = telling[","], telling["."]
        there = f"row {second.rows[at]}, column {second.name!r}"
        raise column.error(
            index, f"has a decimal comma, but {second.quoted(at)} at {there} a point"
        )
    if not telling and doubtful and not preferred:
        advice = 'say `decimal: ","` or `decimal: "."` under `train.data`'
        raise doubtful[0].error(doubtful[1], f"could be a fraction or thousands: {advice}")
    return next(iter(telling), preferred or ".")


def numbers_in(column: Column, mark: str, are_whole: bool) -> np.ndarray:
    """Parse a column as float64, or losslessly as int64 if its numbers should be whole and are.

    A column that its file gives a numeric type keeps that type.
    """
    if not column.is_text:
        numbers = np.asarray(column.cells)
        if not column.cells.null_count and np.isfinite(numbers).all():
            return numbers
        column, mark = column.as_text(), "."  # to be refused as it would be in CSV
    if mark == ".":
        with suppress(pa.ArrowInvalid):
            if np.isfinite(numbers := _parsed(column.cells, are_whole)).all():
                return numbers
    if not (fits := _is_number(cells := column.cells, mark)).all():
        advice = "; if the column has categories, list it under `train.data.categorical`"
        raise _refusal(
            column, int(fits.argmin()), f"is not a number{advice * int((~fits).sum() > 1)}"
        )
    plain = {f"[{_OTHER_MARK[mark]}{_GROUPING}+]": "", ",": ".", "−": "-"}
    for pattern, replacement in (plain | {"(?i)true": "1", "(?i)false": "0"}).items():
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return _parsed(cells, are_whole)


def _parsed(cells: Any, are_whole: bool) -> np.ndarray:
    numbers = np.asarray(pc.cast(cells, pa.float64()))
    with suppress(pa.ArrowInvalid):
        return np.asarray(pc.cast(cells, pa.int64())) if are_whole else numbers
    return numbers


def categories_in(column: Column) -> list[str]:
    """Return a column's distinct categories, sorted. Near-duplicates are an error."""
    first: dict[str, str] = {}
    column = column if column.is_text else column.as_text()
    for text in pc.unique(column.cells).to_pylist():
        name = unicodedata.normalize("NFC", text)
        if text.lower() in MISSING:
            raise _refusal(column, _index_of(text, column))
        if (other := first.setdefault(folded(name), name)) != name:
            advice = "spell them alike, or list the categories under `categorical`"
            raise column.error(_index_of(text, column), f"is nearly {other!r}: {advice}")
    return sorted(first.values())


def codes_in(column: Column, categories: Sequence[str]) -> np.ndarray:
    """Return each cell's index among the categories."""
    positions = {name: number for number, name in enumerate(categories)}
    column = column if column.is_text else column.as_text()
    texts, codes = pc.unique(column.cells), []
    for text in texts.to_pylist():
        found = [text] if text in positions else namesakes(text, categories)
        if len(found) != 1 and text.lower() in MISSING:
            raise _refusal(column, _index_of(text, column))
        if len(found) != 1:
            place = column.place(_index_of(text, column))
            raise Error(f"{place}: {unknown('category', text, categories)}")
        codes.append(positions[found[0]])
    return np.array(codes, np.int64)[np.asarray(pc.index_in(column.cells, texts))]


def _index_of(text: str, column: Column) -> int:
    return int(pc.index(column.cells, text).as_py())


def _refusal(column: Column, index: int, problem: str = "is missing") -> Error:
    text = column.cells[index].as_py()
    if text.lower() in MISSING:
        return Error(f"{column.place(index)}: the value is missing{f' ({text})' if text else ''}")
    return column.error(index, problem)
