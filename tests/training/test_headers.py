"""No row that holds data is taken for a header, a title or a comment."""

import io
import itertools
import string

import numpy as np
import pytest

import graphc
from tests.training.test_tables import CLEAN, X, model, read

pytestmark = pytest.mark.filterwarnings("error")

LETTERS = string.ascii_uppercase * 6
COLUMNS = {"columns": {"kind": 1}}


def table(letters):
    return "".join(f"{letter},{2 * n + 9},{n}\n" for n, letter in enumerate(letters))


def numbers(count):
    return [[2 * n + 9, n] for n in range(count)]


def one_input(width=None):
    (g := graphc.Graph()).input("x", ("batch", width or "width"))
    return g


@pytest.mark.parametrize("header", [False, None])
@pytest.mark.parametrize("letters", [LETTERS, LETTERS[:26], LETTERS[23:], sorted(LETTERS)])
def test_a_cell_that_equals_an_inputs_name_is_no_header(file, letters, header):
    found = read(file(table(letters)), model(2, 26), header=header, **COLUMNS)
    assert found == {"x": numbers(len(letters)), "kind": [ord(x) - ord("A") for x in letters]}


@pytest.mark.parametrize("header", [True, None])
def test_nor_does_it_displace_the_header(file, header):
    path = file("letter,a,b\n" + table(LETTERS[:26]))
    assert read(path, one_input(28), header=header)["x"][25][-2:] == [59, 25]
    path = file("\n".join(["letter", *LETTERS]))
    assert len(read(path, one_input(26), header=True)["x"]) == 156


def test_every_row_is_read_or_the_reader_speaks_up(file):
    """All tables of three rows from a few kinds of cell, under each setting."""
    rows = ["x,1", "a,2", "a,", "x,a", "# 1,3", "4,5"]
    (g := graphc.Graph()).input("x", ("batch", "width"))
    counted = 0
    for chosen, header in itertools.product(itertools.product(rows, repeat=3), [False, True]):
        try:
            found = read(file("\n".join(chosen)), g, header=header)["x"]
        except (graphc.Error, UserWarning):
            continue
        may_be_titles = {"# 1,3", "a," if header else None}
        titles = len(list(itertools.takewhile(may_be_titles.__contains__, chosen)))
        assert 3 - header - titles <= len(found) <= 3, (chosen, header)
        counted += 1
    assert counted > 50


def test_an_explicit_header_is_obeyed(file):
    path = file("x,red\ny,blue\nz,red\n")
    assert len(read(path, one_input(), header=False)["x"]) == 3
    assert len(read(path, one_input(), header=True)["x"]) == 2
    assert read(file("1,2\n3,4\n"), one_input(), header=True)["x"] == [[3, 4]]
    assert read(file("# a,b\n1,2\n3,4\n"), one_input(), header=True)["x"] == [[1, 2], [3, 4]]
    with pytest.raises(graphc.Error, match="row 1, column '1': 'x' is not a number"):
        read(file("x\n1\n2\n"), one_input(), header=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,0\n2,1\na,kind\n3,1\n", "row 3 looks like the header, but row 1 above it like data"),
        ("\n".join(["letter", *LETTERS[:26]]), "row 25 looks like the header, but row 1"),
        ("X,7,3\nA,1,2\nB,5,6\n", "row 1 could be a header or data"),
        ("p,x,s\ne,x,s\np,b,y\n", "row 1 could be a header or data"),
        ("A,,\nA,1,2\nB,3,4\n", "row 1, column '2': the value is missing"),
        ("7\n1,2\n3,4\n", "row 1 has 1 cells, and not 2"),
    ],
)
def test_a_first_row_in_doubt_is_refused(file, content, message):
    g = model(1) if "kind" in content else one_input()
    with pytest.raises(graphc.Error, match=message):
        read(file(content), g)


@pytest.mark.parametrize(
    ("content", "rows", "message"),
    [
        ("red\nblue\ngreen\n", 2, "row 1 is taken for the header, but could be data: say `header"),
        ("x,2019,2020\nA,1,2\nB,3,4\n", 2, "row 1 is taken for the header"),
        ("Survey\n1,2\n3,4\n", 2, "row 1 is passed over as a title"),
    ],
)
def test_a_guess_comes_with_a_warning(file, content, rows, message):
    with pytest.warns(UserWarning, match=message):
        assert len(read(file(content), one_input())["x"]) == rows


@pytest.mark.parametrize("first", ["true,false", "# 1,5"])
def test_a_first_row_of_other_values_is_data(file, first):
    rest = "false,true" if first[0] == "t" else "two,6"
    assert len(read(file(f"{first}\n{rest}\n{rest}\n"), one_input())["x"]) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("\n2,", "\n,,,\n2,"), "the empty row 4 is passed over"),
        (CLEAN.replace("\n2,", "\n\n,\n2,"), "2 empty rows, from row 4 on, are passed over"),
        (CLEAN + ",,,\n\n", "the empty row 5 is passed over, so results do not line up.*Delete"),
    ],
)
def test_empty_rows_are_passed_over_with_one_warning(file, content, message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert read(file(content))["x"] == X
    assert len(caught) == 1


@pytest.mark.parametrize(
    "titles", ["Report\nby me\nv2\n\n", "Exported,2024-01-01\n\n", "Report,\n,\n", "# a, b\n"]
)
@pytest.mark.parametrize("header", [True, None])
def test_titles_give_way_to_the_header(file, titles, header):
    found = read(file(f"{titles}a,kind\n5,1\n"), model(1), header=header)
    assert found == {"x": [[5]], "kind": [1]}


def test_an_empty_first_row_counts_but_line_ends_after_the_last_do_not(file):
    assert read(file(CLEAN + "\n \r\n"))["x"] == X
    with pytest.warns(UserWarning, match="the empty row 1 is"):
        read(file(",\n1,2\n"), one_input())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fmt": "%9.3f"},
        {"newline": "\r\n"},
        {"header": "a b c", "footer": "the end"},
        {"header": "made by a script, on a Monday"},
        {"header": "a b c", "comments": ""},
        {"delimiter": ","},
        {"delimiter": ", "},
    ],
    ids=str,
)
@pytest.mark.parametrize("count", [1, 4])
def test_what_savetxt_writes(file, options, count):
    x = (np.arange(3 * count).reshape(-1, 3) - 2) * 125.25
    np.savetxt(text := io.StringIO(), x, **options)
    assert read(file(text.getvalue(), "x.txt"), one_input(3))["x"] == x.tolist()


def test_savetxts_header_names_the_columns(file):
    np.savetxt(text := io.StringIO(), [[2, 0.5], [1, 1.5]], header="kind a")
    assert read(file(text.getvalue()), model(1)) == {"x": [[0.5], [1.5]], "kind": [2, 1]}


def test_spaces_within_one_column_do_not_split_it(file):
    assert read(file("x\n1 200\n34 500\n"), one_input())["x"] == [[1200], [34500]]
    assert read(file("x\nroute 66\nroute 9\n"), one_input())["x"] == [[1, 0], [0, 1]]


def test_no_table_is_passed_over_in_silence(file):
    one, other = file("1\n", "one.csv"), file("2\n", "other.csv")
    with pytest.raises(graphc.Error, match=r"both .*one.csv and .*other.csv give input 'x'"):
        read([{"x": one}, {"x": other}], one_input())
    with pytest.warns(UserWarning, match="one.csv is passed over"):
        read([{"x": [[3]]}, one], one_input())
