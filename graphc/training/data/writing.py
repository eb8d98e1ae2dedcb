"""Writing results as .npz, .npy, CSV or TSV."""

from __future__ import annotations

import csv
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.files import check_replaceable, replacing
from graphc.ir import dtypes

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"\s*[=+\-@\t\r＝＋－＠]")
_ROWS_AT_ONCE = 4096


def check_writable(path: str | os.PathLike[str], count: int) -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in (".npz", *_DELIMITERS) and (suffix, count) != (".npy", 1):
        endings = ".npz, .csv or .tsv, or for one array in .npy"
        raise Error(f"cannot write {path}: its name must end in {endings}")
    check_replaceable(path)


def write_arrays(
    path: str | os.PathLike[str],
    arrays: Mapping[str, np.ndarray],
    classes: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Write arrays to a file. `classes` name a table's columns, and bfloat16 becomes float32."""
    plain = {
        name: array.astype(dtypes.FLOAT32) if array.dtype == dtypes.BFLOAT16 else array
        for name, array in arrays.items()
    }
    check_writable(path, len(plain))
    with replacing(path) as scratch:
        if (suffix := Path(path).suffix.lower()) in _DELIMITERS:
            _write_table(scratch, plain, classes or {}, _DELIMITERS[suffix])
        elif suffix == ".npy":
            with scratch.open("wb") as file:
                np.save(file, next(iter(plain.values())))
        else:
            _write_archive(scratch, plain)


def _write_archive(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an .npz by hand: np.savez takes names as keywords, so none could be "file"."""
    # No name may lead an unpacked member out of its folder.
    members = {re.sub(r"[/\\\0]", "_", name): array for name, array in arrays.items()}
    if len(members) < len(arrays):
        raise Error("two outputs differ only in slashes, which the names in an .npz cannot have")
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in members.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _write_table(
    path: Path,
    arrays: Mapping[str, np.ndarray],
    classes: Mapping[str, Sequence[str]],
    delimiter: str,
) -> None:
    """Write CSV or TSV, with a column for each element of a row. A scalar repeats in all rows."""
    if len(lengths := {len(array) for array in arrays.values() if array.ndim} or {1}) > 1:
        found = ", ".join(f"{name!r} has {len(x)}" for name, x in arrays.items() if x.ndim)
        raise Error(f"a table needs one number of rows, but {found}: write .npz")
    (rows,) = lengths
    columns = [np.broadcast_to(x, (rows, *x.shape[1:])) for x in arrays.values()]
    titles = [x for name, array in arrays.items() for x in _titles(name, array, classes.get(name))]
    # Without the byte-order mark, Excel would read the text in the machine's own code page.
    texts = (x.flat for x in arrays.values() if x.dtype.kind == "U")
    is_ascii = all(x.isascii() for each in (titles, *classes.values(), *texts) for x in each)
    with path.open("w", newline="", encoding="utf-8" if is_ascii else "utf-8-sig") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_as_text, titles))
        for start in range(0, rows, _ROWS_AT_ONCE):
            parts = [_cells(column[start : start + _ROWS_AT_ONCE]) for column in columns]
            writer.writerows(np.concatenate(parts, axis=1).tolist())


def _titles(name: str, array: np.ndarray, classes: Sequence[str] | None) -> Iterator[str]:
    if array.ndim < 2 or array.shape[1:] == (1,):
        yield name
    elif classes and array.shape[1:] == (len(classes),):
        yield from (f"{name}.{each}" for each in classes)
    else:
        yield from (".".join(map(str, (name, *index))) for index in np.ndindex(array.shape[1:]))


def _cells(rows: np.ndarray) -> Any:
    if rows.dtype.kind == "U":
        rows = np.vectorize(_as_text, [object])(rows)
    elif rows.dtype.kind == "f":
        rows = rows.astype(str).astype(float)  # with no more digits than its own type needs
    elif rows.dtype.kind == "b":
        rows = rows.astype(int)
    return rows.astype(object).reshape(len(rows), -1)


def _as_text(text: str) -> str:
    """Escape what a spreadsheet would take for a formula, number or date: `=1`, `007`, `1-2`."""
    is_taken = _FORMULA.match(text) or re.fullmatch(r"[\d\s.,:/%eE+-]*\d[\s%]*", text)
    return f"'{text}" if is_taken and not re.fullmatch(r"0|[1-9]\d{0,14}", text) else str(text)
