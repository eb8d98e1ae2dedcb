"""Parquet and JSON Lines."""

import contextlib
import datetime
import decimal
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphc
from tests.training.test_tables import CLEAN, X, model, read

COLUMNS = {
    "width": [1.5, -0.25, 2],
    "mass": [1200, 30, 4500.5],
    "soil": ["sand", "clay", "loess"],
    "kind": ["rosé", "red", "white"],
}
EXPECTED = {"x": X, "kind": [1, 0, 2]}


def parquet(columns, **options):
    pyarrow.parquet.write_table(pa.table(columns), content := io.BytesIO(), **options)
    return content.getvalue(), "data.parquet"


def json_lines(columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return "".join(json.dumps(row) + "\n" for row in rows).encode(), "data.jsonl"


LINES = json_lines(COLUMNS)[0]
ORDINARY = {
    "Parquet": parquet(COLUMNS),
    "without an ending": (parquet(COLUMNS)[0], "data"),
    "row groups": parquet(COLUMNS, row_group_size=1, compression="zstd"),
    "pandas' index": parquet(COLUMNS | {"__index_level_0__": [7, 8, 9]}),
    "other types": parquet(
        {
            "width": pa.array(COLUMNS["width"], pa.float32()),
            "mass": [decimal.Decimal(str(each)) for each in COLUMNS["mass"]],
            "soil": pa.array(COLUMNS["soil"]).dictionary_encode(),
            "kind": pa.array(COLUMNS["kind"], pa.large_string()),
        }
    ),
    "JSON Lines": (LINES, "data.jsonl"),
    "packed": (gzip.compress(LINES), "data.NDJSON.gz"),
    "from Windows": (LINES.decode().replace("\n", "\r\n\r\n").encode("utf-16"), "data.json"),
    "numbers as text": json_lines(COLUMNS | {"mass": ["1200", "30", "4500.5"]}),
}
both_formats = pytest.mark.parametrize("write", [parquet, json_lines])


@pytest.mark.parametrize("name", ORDINARY)
def test_they_read_as_csv_does(file, name):
    assert read(file(*ORDINARY[name])) == read(file(CLEAN)) == EXPECTED


@both_formats
def test_lists_and_objects_give_several_numbers(file, write):
    columns = {
        "grid": [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
        "size": [{"width": 0.5, "wet": True}, {"width": 1.5, "wet": False}],
        "tags": [["a", "c"], ["b", "a"]],
        "kind": [2, 0],
    }
    x = [[1, 2, 3, 4, 0.5, 1, 1, 0, 0, 0, 0, 1], [5, 6, 7, 8, 1.5, 0, 0, 1, 0, 1, 0, 0]]
    assert read(file(*write(columns)), model(12)) == {"x": x, "kind": [2, 0]}
    assert read(file(*write(columns)), model(1), columns={"x": "size.width"})["x"] == [[0.5], [1.5]]


@both_formats
def test_whole_numbers_keep_their_digits_and_may_be_categories(file, write):
    (g := graphc.Graph()).input("id", ("batch",), "int64")
    path = file(*write({"id": [2**62 + 1, 10]}))
    assert read(path, g) == {"id": [2**62 + 1, 10]}
    assert read(path, g, categorical={"id": [10, 2**62 + 1]}) == {"id": [1, 0]}


def test_dates_are_spelled_as_in_csv(file):
    days, order = (
        ["2024-02-01", "2023-12-31"],
        {"categorical": {"kind": ["2024-02-01", "2023-12-31"]}},
    )
    dates = list(map(datetime.date.fromisoformat, days))
    for written in (json_lines({"a": [1, 2], "kind": days}), parquet({"a": [1, 2], "kind": dates})):
        assert read(file(*written), model(1), **order) == {"x": [[1], [2]], "kind": [0, 1]}


@both_formats
@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"mass": [1, None, 2]}, "row 2, column 'mass': the value is missing"),
        ({"mass": [1, 1e39, 2]}, r"row 2, column 'mass': 1e\+39 is too large for float32"),
        ({"soil": ["sand", "clay", None]}, "row 3, column 'soil': the value is missing"),
        ({"kind": [0, 3, 1]}, "row 2, column 'kind': 3 is out of range"),
        ({"mass": [[1], [2], [3, 4]]}, "row 3, column 'mass': a list of 2, but row 1 has one of 1"),
        ({"mass": [[1], None, [3]]}, "row 2, column 'mass': the value is missing"),
    ],
)
def test_a_bad_cell_is_refused_with_its_row_and_column(file, write, changed, message):
    with pytest.raises(graphc.Error, match=message):
        read(file(*write(COLUMNS | changed)))


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (parquet(COLUMNS | {"mass": [b"\xff"] * 3}), "'mass' has the type binary"),
        (parquet(COLUMNS | {"mass": [1, 2, np.nan]}), "row 3, column 'mass': the value is missing"),
        (json_lines(COLUMNS | {"mass": [1, 2, np.nan]}), "line 3: NaN is no|row 3, column 'mass'"),
        (parquet({"mass": pa.array([], pa.int8())}), "has no rows"),
        ((parquet(COLUMNS)[0][:-9], "data"), "cannot read .*data"),
        ((LINES[:-9], "data.jsonl"), "cannot read .*data.jsonl: line 3"),
        ((b'[{"a": 1}]', "data.json"), "one object on each line"),
    ],
)
def test_files_that_cannot_be_used(file, written, message):
    with pytest.raises(graphc.Error, match=message):
        read(file(*written))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([parquet(COLUMNS, compression=None), json_lines(COLUMNS)]), st.data())
def test_damage_raises_nothing_but_our_error(tmp_path_factory, written, data):
    content, path = bytearray(written[0]), tmp_path_factory.getbasetemp() / written[1]
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(content)
    with contextlib.suppress(graphc.Error):
        assert len(read(path)["x"][0]) == 5
