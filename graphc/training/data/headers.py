"""Finding the table in a text file: its delimiter, and its header below any title rows."""

from __future__ import annotations

import csv
import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphc.errors import Error, unknown

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-")
COMMENT = "# "  # NumPy also writes it before a header

_DELIMITERS = "\t;|,"  # a comma also occurs within numbers, so it is the last to be believed
_LINES_SAMPLED = 200
_NAMES_LISTED = 8
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n|\Z)")
_NUMBER = re.compile(r"[-+−]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?")


class _Row(NamedTuple):
    number: int  # as a spreadsheet counts them
    start: int  # in bytes
    end: int
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return max((n for n, cell in enumerate(self.cells, 1) if cell), default=0)

    @property
    def names(self) -> list[str]:
        return [self.cells[0].removeprefix(COMMENT), *self.cells[1 : self.width]]


@dataclass(frozen=True)
class Header:
    """The columns of a file that has no header are called 1, 2 and so on."""

    names: Sequence[str]
    delimiter: str
    cells: int  # in most rows, with any empty ones at their end
    first_row: int
    start: int  # of that row, in bytes


@functools.lru_cache(4096)
def folded(name: str) -> str:
    """A name without the differences that people do not mean."""
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFKC", name).casefold())).strip()


def namesakes(name: str, names: Iterable[str]) -> list[str]:
    """Those that equal `name`, or else those that nearly do."""
    names = list(names)
    return [x for x in names if x == name] or [x for x in names if folded(x) == folded(name)]


def the_namesake(what: str, name: str, names: Iterable[str]) -> str:
    if not (found := namesakes(name, names := list(names))):
        raise unknown(what, name, filter(None, names))
    if len(found) > 1:
        raise Error(f"more than one {what} is called {name!r}")
    return found[0]


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return ", ".join(map(repr, names[:_NAMES_LISTED])) + more or "none"


def find_header(content: bytes, expected: Iterable[str], has_header: bool | None) -> Header:
    """`expected` are names that the header may have."""
    hints = {folded(name) for name in expected if not _NUMBER.fullmatch(name)}
    stated = re.match(rb'"?sep=([\t -~])', content)  # as Excel writes and reads it
    delimiters = stated[1].decode() if stated else _DELIMITERS
    samples = {each: list(_rows(content, each))[bool(stated) :] for each in delimiters}
    guesses = [_Guess.of(rows, each, hints) for each, rows in samples.items() if rows]
    if not guesses:
        raise Error("the file is empty")
    guess = max(guesses, key=lambda each: each.merit)
    top, delimiter = guess.top, guess.delimiter
    if has_header is None:
        has_header = guess.matches > 0 or _is_header(top, guess.below)
    if has_header:
        return Header(top.names, delimiter, guess.cells, top.number + 1, top.end)
    names = [str(number) for number in range(1, guess.width + 1)]
    return Header(names, delimiter, guess.cells, top.number, top.start)


class _Guess(NamedTuple):
    """What the file looks like with one delimiter."""

    delimiter: str
    top: _Row
    below: _Row | None
    matches: int
    cells: int
    width: int

    @staticmethod
    def of(rows: Sequence[_Row], delimiter: str, hints: set[str]) -> _Guess:
        def usual(numbers: Iterable[int]) -> int:
            return max((count, number) for number, count in Counter(numbers).items())[1]

        width, cells = usual(row.width for row in rows), usual(len(row.cells) for row in rows)
        matches = [len(hints.intersection(map(folded, row.names))) for row in rows]
        at = max(range(len(rows)), key=lambda n: (matches[n], not _is_title(rows[n], width)))
        below = rows[at + 1] if at + 1 < len(rows) else None
        return _Guess(delimiter, rows[at], below, matches[at], cells, width)

    @property
    def merit(self) -> tuple[int, bool, bool]:
        return self.matches, self.top.width >= self.width, self.cells > 1


def _is_title(row: _Row, width: int) -> bool:
    """A short row of numbers is none: it is data, of which something is missing."""
    is_data = all(_NUMBER.fullmatch(cell) for cell in row.cells if cell) and row.width > 1
    return row.cells[0].startswith(COMMENT) or (row.width < width and not is_data)


def _is_header(top: _Row, below: _Row | None) -> bool:
    def is_number(cell: str) -> bool:
        return bool(_NUMBER.fullmatch(cell))

    if not any(map(is_number, top.cells)):
        return True
    pairs = zip(top.cells, below.cells if below else [], strict=False)
    is_unlike = any(
        is_number(b) and not is_number(a) and a.lower() not in MISSING for a, b in pairs
    )
    if is_unlike or (top.width > 2 and top.cells == list(map(str, range(top.width)))):
        raise Error(
            f"row {top.number} could be a header or data: say `header: true` or `header: false`"
        )
    return False


def _rows(content: bytes, delimiter: str) -> Iterator[_Row]:
    """The first ones, if they are not blank."""
    ends = [0]

    def lines() -> Iterator[str]:
        for _, line in zip(range(_LINES_SAMPLED), _LINE.finditer(content), strict=False):
            ends.append(line.end())
            yield line[0].decode()

    reader, start = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True), 0
    try:
        for number, cells in enumerate(reader, 1):
            row = _Row(number, start, ends[-1], [cell.strip() for cell in cells])
            yield from [row] if row.width else []
            start = row.end
    except csv.Error:  # a cell too long for this reader: the rows so far must do
        return
