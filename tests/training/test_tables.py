import csv
import gzip
import re

import numpy as np
import pytest

import graphc
from graphc import nn
from graphc.ir.state import stable_key
from graphc.training.data.reading import DataReader, load_data
from graphc.training.data.writing import write_arrays

CLEAN = "width,mass,soil,kind\n1.5,1200,sand,rosé\n-0.25,30,clay,red\n2,4500.5,loess,white\n"
X = [[1.5, 1200, 0, 0, 1], [-0.25, 30, 1, 0, 0], [2, 4500.5, 0, 1, 0]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def model(width=5, classes=3):
    g = graphc.Graph()
    g.outputs = {"logits": nn.dense(g.input("x", ("batch", width)), classes)}
    nn.cross_entropy(g.outputs["logits"], g.input("kind", ("batch",), "int32")).named("loss")
    return g


def read(path, g=None, **layout):
    reader = DataReader(g := g or model(), layout, learns=True)
    return {x: a.tolist() for x, a in reader.arrays(reader.read(path, list(g.inputs))).items()}


pytestmark = pytest.mark.filterwarnings("ignore:.*empty row")

ORDINARY = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "points for thousands": GERMAN.replace("1200", "1.200").replace("4500", "4.500"),
    "spaces for thousands": GERMAN.replace("1200", "1\u202f200"),
    "commas for thousands": CLEAN.replace("1200", '"1,200"'),
    "sep line": "sep=;\n" + GERMAN,
    "title rows": "Wines; a survey\nExported, today\n\n" + CLEAN,
    "padded title": "Wines,,,\n,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "comments": "# a, b, c, d, e\n" + CLEAN + "# the end\n",
    "NumPy's header": "# " + CLEAN,
    "header in capitals": CLEAN.replace("kind", " KIND"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes after spaces": CLEAN.replace(",sand", ', "sand"'),
    "all quoted": "\n".join('"' + x.replace(",", '","') + '"' for x in CLEAN.split()),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "one spare comma": CLEAN.replace("red", "red,"),
    "pandas' index": "\n".join(f"{n or ''},{x}" for n, x in enumerate(CLEAN.split())),
    "other spellings": CLEAN.replace("-0.25", "−.25").replace("1200", "+1.2E3"),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_reads_as_a_clean_one(file, name):
    assert read(file(ORDINARY[name])) == {"x": X, "kind": [1, 0, 2]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("30", ""), "row 3, column 'mass': the value is missing"),
        (
            "Title\n\n" + CLEAN.replace("\n2,", "\n\n \nNaN,"),
            r"row 8, column 'width'.*missing \(NaN",
        ),
        (CLEAN.replace("clay", "NA"), "row 3, column 'soil': the value is missing"),
        (CLEAN.replace("30", "3O"), "row 3, column 'mass': '3O' is not a number"),
        (CLEAN.replace("30", "inf"), "row 3, column 'mass': 'inf' is not a number"),
        (CLEAN.replace("30", "1e39"), "row 3, column 'mass': '1e39' is too large for float32"),
        (CLEAN.replace("white", "Red"), "row 4, column 'kind': 'Red' is nearly 'red'"),
        (
            CLEAN + "1,1,sand,yellow\n",
            "row 5, column 'kind': 'yellow', class 3 of .*, is out of range",
        ),
        (CLEAN.replace(",30", ""), "row 3 has 3 cells, and not 4"),
        (CLEAN.replace(",30", ",30,5"), "row 3 has 5 cells, and not 4"),
        (CLEAN.replace("red", '"red'), "row 3 opens a quotation"),
        (GERMAN.replace("1,5", "1.5"), "row 3, column 'width': '-0,25' has a decimal comma"),
        (CLEAN.replace("mass", "width"), "more than one column is called 'width'"),
        (
            CLEAN.replace("loess", "sand"),
            "takes 5 numbers a row.* give 4; 'soil' has the categories 'clay', 'sand'",
        ),
        (CLEAN.replace("kind", "sort"), "no columns are named for the inputs 'x', 'kind'"),
        (CLEAN + "Total,5730.5,sand,red\n", "row 5 begins with 'Total'"),
        (CLEAN.split()[0], "no rows below the header"),
        ("\n \n", "the file is empty"),
        (b"\1\0\2\3", "neither text"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_row_and_column(file, content, message):
    with pytest.raises(graphc.Error, match=f"data.csv: .*{message}"):
        read(file(content))


@pytest.mark.parametrize(
    ("label", "message"),
    [("3", "out of range.*0 to 2"), ("-1", "out of range"), ("1.5", "cannot be held in int32")],
)
def test_numbered_labels(file, label, message):
    assert read(file("a,kind\n1,2.0\n2,TRUE\n"), model(1))["kind"] == [2, 1]
    with pytest.raises(graphc.Error, match=f"row 3, column 'kind': '{label}'.*{message}"):
        read(file(f"a,kind\n1,0\n2,{label}\n"), model(1))


def test_amounts_are_not_taken_for_categories(file):
    with pytest.raises(graphc.Error, match=r"row 2, column 'a': '5%' is not a number; if the"):
        read(file("a,kind\n5%,0\n$7,1\n"), model(1))


def test_whole_numbers_keep_all_their_digits(file):
    (g := graphc.Graph()).input("id", ("batch",), "int64")
    assert read(file(f"id\n{2**62 + 1}\n"), g) == {"id": [2**62 + 1]}


@pytest.mark.parametrize(("mark", "value"), [(",", 1.234), (".", 1234)])
def test_a_number_that_reads_both_ways_needs_the_option(file, mark, value):
    path = file("a;kind\n7;0\n1,234;1\n")
    with pytest.raises(graphc.Error, match=r"row 3, column 'a': '1,234' could be .*`decimal"):
        read(path, model(1))
    assert read(path, model(1), decimal=mark)["x"] == [[7], [value]]


def test_one_column_of_decimal_commas(file):
    (g := graphc.Graph()).input("x", ("batch",))
    assert read(file("x\n1,5\n2,25\n"), g) == {"x": [1.5, 2.25]}


def test_without_a_header_columns_are_numbered(file):
    body = CLEAN.partition("\n")[2]
    assert read(file(body), columns={"kind": 4}) == read(file(CLEAN))
    with pytest.raises(graphc.Error, match="row 1 could be a header or data"):
        read(file("0,1,2\n5,6,1\n"), model(2), columns={"kind": 2})
    assert read(file("0,1,2\n5,6,1\n"), model(2), columns={"kind": 3}, header=False)["kind"] == [
        2,
        1,
    ]
    assert read(file("0,1,2\n5,6,1\n"), model(2), columns={"kind": 2}, header=True)["x"] == [[5, 6]]


def test_columns_are_chosen_and_categories_listed(file):
    path = file("note,p1,p2,Zone_Code,wet,kind\n,1,2,30,yes,NA\nfine,3,4,10,no,EU\n")
    categorical = {"zone code": [30, 20, 10], "kind": ["NA", "EU"]}
    columns = {"x": ["wet", "p*", "zone code"]}
    expected = {"x": [[1, 1, 2, 1, 0, 0], [0, 3, 4, 0, 0, 1]], "kind": [0, 1]}
    assert read(path, model(6), columns=columns, categorical=categorical) == expected
    with pytest.raises(graphc.Error, match="unknown column 'wett'; did you mean 'wet'"):
        read(path, columns={"x": "wett"})


def test_what_training_learned_reads_later_files(file, tmp_path):
    rows = [
        f"{10**9 + n**2},7,{['clay', 'loess', 'sand'][n % 3]},{'abc'[n % 3]}" for n in range(12)
    ]
    path, g = file("\n".join(["time,constant,soil,kind", *rows])), model()
    options = {"minimize": "loss", "layout": {"standardize": True}, "progress": False, "on": "cpu"}
    result = graphc.train(g, path, holdout=0.25, **options)
    assert result["classes"] == {"kind": ["a", "b", "c"]}
    g.save(tmp_path / "weights")
    (fresh := model()).restore(tmp_path / "weights")
    x = load_data(fresh, path)["x"]
    trained_on = np.argsort(np.random.default_rng(stable_key(0, "holdout")).permutation(12)) >= 3
    assert (x[trained_on, 0].mean(), x[trained_on, 0].std()) == pytest.approx((0, 1), abs=1e-6)
    assert x[:3, 1:].tolist() == [[0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    later = file(f"SOIL;more;Constant;time\nSand;1;7;{10**9 + 4}\n", "later.csv")
    np.testing.assert_array_equal(load_data(fresh, later)["x"], x[2:3])
    with pytest.raises(graphc.Error, match="row 2, column 'soil': unknown category 'snad'; did"):
        load_data(fresh, file("soil,constant,time\nsnad,7,1\n"))
    with pytest.raises(graphc.Error, match="weights do not tell this column's categories"):
        load_data(model(), path)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"columns": {"x": ["mass", "width", "soil"]}}, "`columns` has 'mass', .* for 'x', not 'w"),
        ({"categorical": {"kind": ["white", "rosé", "red"]}}, "`categorical` has 'white', "),
        ({"categorical": ["mass"]}, "'mass', which was a column of numbers"),
        ({"columns": {"x": ["WIDTH", "m*", "soil"]}, "categorical": ["soil"]}, None),
    ],
)
def test_keys_that_differ_from_the_saved_ones_give_one_warning(file, recwarn, layout, message):
    options = {"minimize": "loss", "epochs": 0, "on": "cpu", "holdout": (path := file(CLEAN))}
    graphc.train(g := model(), path, **options)
    graphc.train(g, path, layout=layout, **options)
    assert [bool(re.search(message, str(x.message))) for x in recwarn] == [True] * bool(message)
    assert load_data(g, path)["x"].tolist() == X


def test_written_text_stays_text_in_a_spreadsheet(tmp_path):
    texts = np.array(["=1+1", "@x", "-a", "007", "1-2", "12", 'ünï, "quoted"'])
    numbers = -np.arange(14, dtype="float32").reshape(7, 2) / 10
    arrays = {"+name": texts, "p": numbers, "is": numbers[:, 0] < 0, "all": np.array(3)}
    write_arrays(tmp_path / "out.csv", arrays, {"p": ["é", "b"]})
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with open(tmp_path / "out.csv", encoding="utf-8-sig") as file:
        header, *rows = csv.reader(file)
    assert header == ["'+name", "p.é", "p.b", "is", "all"]
    assert [row[0] for row in rows] == ["'=1+1", "'@x", "'-a", "'007", "'1-2", "12", texts[-1]]
    assert rows[1][1:] == ["-0.2", "-0.3", "1", "3"]
    with pytest.raises(graphc.Error, match="one number of rows"):
        write_arrays(tmp_path / "out.csv", {"a": numbers, "b": numbers.T})
