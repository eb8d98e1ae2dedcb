"""Finding the table in a text file: its delimiter, and its header below any title rows.

A row is passed over only as a title or a comment, and never if it looks like the data below it.
"""

from __future__ import annotations

import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from graphc.errors import Error
from graphc.training.data.names import folded

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-")
COMMENT = "# "  # NumPy also writes it before a header

_DELIMITERS = "\t;|,"  # a comma also occurs within numbers, so it is the last to be believed
_LINES_SAMPLED = 200
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n|\Z)")
_NUMBER = re.compile(r"[-+−]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?")
_VALUE = re.compile(rf"{_NUMBER.pattern}|[-+−]?\d[\d.,\s'’]*|(?i:true|false|[-+]?inf)")
_SPACED_NUMBERS = re.compile(rb"(?i)\s*(?:(?:[-+.\d][-+.\de]*|nan|-?inf)(?:\s+|$)){2,}")
_THOUSANDS = re.compile(rb"\s*[-+]?[1-9]\d{0,2}( \d{3})+(\.\d*)?\s*")
_SAY_WHICH = "say `header: true` or `header: false`"


class _CsvRow(NamedTuple):
    number: int  # as a spreadsheet counts them
    start: int  # in bytes
    end: int
    cells: list[str]  # without the empty ones at its end
    length: int  # with them

    @property
    def width(self) -> int:
        return len(self.cells)

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith(COMMENT)

    @property
    def names(self) -> list[str]:
        return [self.cells[0].removeprefix(COMMENT), *self.cells[1:]]

    @property
    def filled(self) -> list[tuple[int, str]]:
        """The cells that are not missing, each with its column's index."""
        return [(n, cell) for n, cell in enumerate(self.cells) if cell.lower() not in MISSING]


@dataclass(frozen=True)
class CsvHeader:
    """A table's column names, delimiter and first row. Unnamed columns are 1, 2 and so on."""

    names: Sequence[str]
    delimiter: str
    cells: int  # in most rows, with any empty ones at their end
    first_row: int
    start: int  # of that row, in bytes
    doubt: str | None = None  # for a warning, if a row that was passed over might be data


def with_tabs_for_spaces(content: bytes) -> bytes:
    """Convert space-separated numbers, as `np.savetxt` writes, to TSV. Other text is kept."""
    comment = COMMENT.encode()
    lines = (line[0] for line in itertools.islice(_LINE.finditer(content), _LINES_SAMPLED))
    rows = [line for line in lines if line.strip() and not line.startswith(comment)]
    rows = rows[1:] or rows  # the first may be a header
    is_spaced = all(b" " in row and _SPACED_NUMBERS.fullmatch(row) for row in rows)
    if not is_spaced or all(b"\t" in row or _THOUSANDS.fullmatch(row) for row in rows):
        return content
    converted, is_above = [], True
    for line in content.splitlines():
        if not line.startswith(comment):
            converted.append(b"\t".join(line.split()))
            is_above &= not line.strip()
        else:
            converted.append(comment + b"\t".join(line.split()[1:]) if is_above else line)
    return b"\n".join(converted)


def find_header(content: bytes, expected: Iterable[str], has_header: bool | None) -> CsvHeader:
    """Find a text table's delimiter and header. `expected` are names that it may have."""
    hints = {folded(name) for name in expected if not _NUMBER.fullmatch(name)}
    stated = re.match(rb'"?sep=([\t -~])', content)  # as Excel writes and reads it
    samples = [
        _Sniffer(rows, delimiter, set() if has_header is False else hints, bool(stated))
        for delimiter in (stated[1].decode() if stated else _DELIMITERS)
        if (rows := list(_rows(content, delimiter))[bool(stated) :])
    ]
    if not samples:
        raise Error("the file is empty")
    sample = max(samples, key=lambda each: each.merit)
    if has_header is False:
        return sample.without_header()
    return sample.with_header() if has_header else sample.as_it_seems()


class _Sniffer:
    """Guesses the header from the first rows of a file, as one delimiter splits them."""

    def __init__(
        self, rows: Sequence[_CsvRow], delimiter: str, hints: set[str], has_preamble: bool
    ) -> None:
        def usual(numbers: Iterable[int]) -> int:
            return max((count, number) for number, count in Counter(numbers).items())[1]

        self._rows, self._delimiter, self._hints = rows, delimiter, hints
        self._has_preamble = has_preamble
        plain = [row for row in rows if not row.is_comment] or rows
        # Rows below one that may be the header are no titles, so they tell what the data is like.
        named = (n for n, row in enumerate(plain) if not hints.isdisjoint(map(folded, row.cells)))
        body = plain[next(named, -1) + 1 :] or plain
        self._width, self._length = usual(x.width for x in body), usual(x.length for x in body)
        full = (row for row in plain if row.width >= self._width)
        self._counts = Counter(pair for row in full for pair in row.filled)
        votes = Counter[int]()
        for column, cell in (x for row in body if row.width >= self._width for x in row.filled):
            votes[column] += 1 if _VALUE.fullmatch(cell) else -1
        self._numeric = {column for column, vote in votes.items() if vote >= 0}

    @property
    def merit(self) -> tuple[int, bool, bool]:
        return self._matches(self._top), self._top.width >= self._width, self._length > 1

    def with_header(self) -> CsvHeader:
        top = self._first if self._data_above(self._top) else self._top
        if not (self._holds_data(top) and (above := self._above(top))):
            return self._below(top)
        if (last := above[-1]).is_comment:
            is_numpys = last.width == top.width and not self._matches(top)
            return self._below(last if is_numpys else top)
        doubt = (
            f"row {top.number} is taken for the header, since row {last.number} does not name"
            f" {self._width} columns. Name them all there, or begin that row with {COMMENT!r}"
        )
        return self._below(top, doubt)

    def without_header(self) -> CsvHeader:
        top = next(row for row in self._rows if row is self._first or self._holds_data(row))
        doubt, above = None, self._above(top)
        if titles := [row for row in above if not row.is_comment]:
            doubt = (
                f"row {titles[0].number} is passed over as a title. If it is data, give it"
                f" {self._width} cells; if not, begin it with {COMMENT!r}"
            )
        # Empty rows at the very top are the table's own.
        number, start = (top.number, top.start) if above or self._has_preamble else (1, 0)
        names = [str(column) for column in range(1, self._width + 1)]
        return CsvHeader(names, self._delimiter, self._length, number, start, doubt)

    def as_it_seems(self) -> CsvHeader:
        top = self._top
        if data := self._data_above(top):
            raise Error(
                f"row {top.number} looks like the header, but row {data[0].number} above it like"
                f" data: move the header to the top, begin titles with {COMMENT!r}, or {_SAY_WHICH}"
            )
        numbers = list(filter(_NUMBER.fullmatch, top.names))
        is_named, heads_numbers = self._matches(top) > 0, self._heads_numbers(top)
        if heads_numbers and (is_named or not numbers):
            return self._below(top)
        if not is_named and not heads_numbers and (numbers or self._has_values(top)):
            if top.width <= 2 or top.cells != list(map(str, range(top.width))):  # as pandas' are
                return self.without_header()
        elif not numbers and is_named and not self._recurring(top):
            return self._below(top)
        elif (is_named and _ascend(numbers)) if numbers else 2 * self._recurring(top) <= top.width:
            doubt = f"row {top.number} is taken for the header, but could be data: {_SAY_WHICH}"
            return self._below(top, doubt)
        raise Error(f"row {top.number} could be a header or data: {_SAY_WHICH}")

    @functools.cached_property
    def _first(self) -> _CsvRow:
        """The first row that is as wide as the table, and no comment."""
        for row in self._rows:
            is_wide = row.width >= self._width
            # Where the first column is text, `# 1` may be a value.
            is_data = row.width == self._width and self._numeric and self._holds_data(row)
            if is_wide and (is_data or not row.is_comment):
                return row
        return self._rows[0]

    @functools.cached_property
    def _top(self) -> _CsvRow:
        """The likeliest header: the row with most expected names that is not itself data."""

        def may_be_header(row: _CsvRow) -> bool:
            if self._is_aside(row) and self._data_above(row):
                return False
            # The header leaves a column of numbers unnamed if that is pandas' index.
            is_text = not any(row.cells[n] for n in self._numeric if n < row.width)
            is_text &= not self._is_aside(row) and not self._recurring(row)
            return is_text or self._heads_numbers(row) or self._is_set_apart(row)

        named = [row for row in self._rows if self._matches(row) and may_be_header(row)]
        return max([self._first, *sorted(named, key=self._is_aside)], key=self._matches)

    def _below(self, top: _CsvRow, doubt: str | None = None) -> CsvHeader:
        for row in self._above(top):
            if not row.is_comment and self._may_be_data(row, top):
                doubt = (
                    f"row {row.number} is passed over as a title, but could be data. If it is,"
                    f" move it below the header; if not, begin it with {COMMENT!r}"
                )
        return CsvHeader(top.names, self._delimiter, self._length, top.number + 1, top.end, doubt)

    def _may_be_data(self, title: _CsvRow, top: _CsvRow) -> bool:
        if self._is_aside(title):
            return self._holds_data(title) and self._recurring(title) > 0
        if not self._numeric:
            return not self._is_set_apart(top)
        return any(n in self._numeric and _VALUE.fullmatch(cell) for n, cell in title.filled)

    def _is_aside(self, row: _CsvRow) -> bool:
        """Whether a row is a comment, or as short as a title."""
        return row.is_comment or row.width < self._width

    def _above(self, top: _CsvRow) -> list[_CsvRow]:
        return [row for row in self._rows if row.number < top.number]

    def _is_set_apart(self, top: _CsvRow) -> bool:
        """Whether a blank row lies between `top` and the row above it."""
        return any(row.number + 1 < top.number for row in self._above(top)[-1:])

    def _data_above(self, top: _CsvRow) -> list[_CsvRow]:
        """Return the rows above `top` that look like data, unless titles could look so too."""
        full = [x for x in self._above(top) if not self._is_aside(x) and x.width <= self._length]
        like = list(filter(self._holds_data, full)) if self._numeric else full
        if self._is_set_apart(top) or (len(like) == 1 and not self._numeric):
            return [x for x in like if self._recurring(x) or x.width == len(self._numeric)]
        return like

    def _matches(self, row: _CsvRow) -> int:
        """Count the expected names in a row. One that recurs in its column is a value."""
        pairs = enumerate(row.names if self._hints else ())
        named = (pair for pair in pairs if folded(pair[1]) in self._hints)
        return len({folded(name) for n, name in named if not self._recurs(row, n)})

    def _heads_numbers(self, row: _CsvRow) -> bool:
        """Whether a row has text in a column of numbers."""
        return any(n in self._numeric and not _VALUE.fullmatch(cell) for n, cell in row.filled)

    def _has_values(self, row: _CsvRow) -> bool:
        return any(column in self._numeric for column, _ in row.filled)

    def _holds_data(self, row: _CsvRow) -> bool:
        """Whether a row's cells are like those of their columns, though some may be missing."""
        return not self._heads_numbers(row) and (self._has_values(row) or self._recurring(row) > 0)

    def _recurs(self, row: _CsvRow, column: int) -> bool:
        """Whether another row has the same cell in this column."""
        return self._counts[column, row.cells[column]] > (0 if self._is_aside(row) else 1)

    def _recurring(self, row: _CsvRow) -> int:
        return sum(self._recurs(row, column) for column, _ in row.filled)


def _ascend(numbers: Sequence[str]) -> bool:
    """Whether numbers ascend, as those that name columns do, such as years or wavelengths."""
    if len(numbers) > 2 or all(map(str.isdecimal, numbers)):
        with suppress(ValueError):
            return all(float(a) < float(b) for a, b in itertools.pairwise(numbers))
    return False


def _rows(content: bytes, delimiter: str) -> Iterator[_CsvRow]:
    """Yield the non-blank rows among the file's first lines."""
    ends = [0]

    def lines() -> Iterator[str]:
        for line in itertools.islice(_LINE.finditer(content), _LINES_SAMPLED):
            ends.append(line.end())
            yield line[0].decode()

    reader, start = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True), 0
    try:
        for number, given in enumerate(reader, 1):
            cells = [cell.strip() for cell in given]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _CsvRow(number, start, ends[-1], cells, len(given))
            start = ends[-1]
    except csv.Error:  # a cell too long for this reader: the rows so far must do
        return
