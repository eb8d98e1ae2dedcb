"""Sequences of unequal length, from Python and from files."""

import json

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.cli.main import main
from graphc.training.data.dataset import Dataset
from graphc.training.data.reading import DataReader
from tests.helpers import assert_close, counting_plans, integers, normal
from tests.training.test_typed_tables import json_lines, parquet

TOKENS = [[3, 1], [], [2, 2, 4], [1]]
PADDED = [[3, 1, 0], [0, 0, 0], [2, 2, 4], [1, 0, 0]]


def graph(**inputs):
    g = graphc.Graph()
    for name, shape in inputs.items():
        g.input(name, ("batch", *shape), "float32" if name == "x" else "int32")
    return g


def read(g, data, **layout):
    reader = DataReader(g, layout, learns=True)
    return reader.columns(reader.read(data, list(g.inputs)))


def dense(g, data, **layout):
    return {name: np.asarray(x).tolist() for name, x in read(g, data, **layout).items()}


@pytest.fixture(params=["lists", "arrays", "objects", json_lines, parquet])
def saved(request, file):
    """A function that gives columns of lists in one of the forms that users have them in."""

    def saved(**columns):
        if callable(request.param):
            return file(*request.param(columns))
        if request.param == "lists":
            return columns
        arrays = {name: list(map(np.array, rows)) for name, rows in columns.items()}
        is_list = request.param == "arrays"
        return arrays if is_list else {x: np.fromiter(rows, object) for x, rows in arrays.items()}

    return saved


def test_rows_are_padded_with_zeros_and_can_be_measured(saved):
    found = dense(graph(tokens=["time"], n=[]), saved(tokens=TOKENS), lengths={"n": "tokens"})
    assert found == {"tokens": PADDED, "n": [2, 0, 3, 1]}


def test_a_fixed_length_is_filled_only_if_asked(saved):
    found = dense(graph(tokens=[4]), saved(tokens=TOKENS[2:]), pad={"tokens": -1})
    assert found == {"tokens": [[2, 2, 4, -1], [1, -1, -1, -1]]}
    with pytest.raises(graphc.Error):
        dense(graph(tokens=[3]), saved(tokens=TOKENS[2:]))
    with pytest.raises(graphc.Error, match=r"row 3 .* has 3 elements, which is too many for"):
        dense(graph(tokens=[2]), saved(tokens=TOKENS), pad={"tokens": 0})


def test_features_are_standardized_over_true_elements_and_padded_afterwards(saved):
    rows = [[[1.0, 10.0]], [[3.0, 30.0], [1.0, 10.0], [3.0, 30.0]]]
    found = dense(graph(x=["time", 2]), saved(x=rows), standardize=["x"])
    assert found == {"x": [[[-1, -1], [0, 0], [0, 0]], [[1, 1], [-1, -1], [1, 1]]]}


def test_words_are_categories(saved):
    words = [["b", "a", "c"], ["c"]]
    assert dense(graph(words=["time"]), saved(words=words)) == {"words": [[1, 0, 2], [2, 0, 0]]}
    assert dense(graph(x=["time", 3]), saved(x=words))["x"][1] == [[0, 0, 1], [0] * 3, [0] * 3]


def test_columns_of_lists_are_the_features_of_one_sequence(file):
    path = file(*json_lines({"a": [[1, 2], [3]], "b": [[4, 5], [6]]}))
    assert dense(graph(x=["time", 2]), path) == {"x": [[[1, 4], [2, 5]], [[3, 6], [0, 0]]]}
    path = file(*json_lines({"a": [[1, 2], [3]], "b": [[4, 5], [6, 7]]}))
    with pytest.raises(graphc.Error, match="row 2 has a list of 1 in column 'a', but one of 2 in"):
        dense(graph(x=["time", 2]), path)


def test_inputs_that_share_a_length_must_agree_row_by_row(saved):
    data = saved(tokens=TOKENS, tags=[[0, 0], [], [0, 0, 0], [0, 0]])
    with pytest.raises(graphc.Error, match=r"row 4 .* 'time' is 1 for 'tokens', but 2 for 'tags'"):
        read(graph(tokens=["time"], tags=["time"]), data)


def test_a_bad_element_is_named_with_its_row(saved):
    g = graph(tokens=["time"])
    nn.embedding(g.inputs["tokens"], 4, 2, name="words")
    with pytest.raises(
        graphc.Error, match=r"(at \[2, 2\]|row 3, column 'tokens'): 4 is out of range"
    ):
        read(g, saved(tokens=TOKENS))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"pad": {"tokens": 0.5}}, "0.5 cannot be held in int32"),
        ({"pad": {"tokens": [1, 2]}}, "padded with one number"),
        ({"pad": {"tokens": 9}}, "'tokens' is padded with 9, which node 'words' refuses"),
        ({"pad": {"n": 0}}, "its rows are no sequences"),
        ({"pad": 0}, "the value to pad each input with"),
        ({"lengths": {"tokens": "tokens"}}, "not one number for each row"),
        ({"lengths": {"n": "token"}}, "input 'token'"),
    ],
)
def test_bad_layouts_are_refused(layout, message):
    g = graph(tokens=["time"], n=[])
    nn.embedding(g.inputs["tokens"], 5, 2, name="words")
    with pytest.raises(graphc.Error, match=message):
        read(g, {"tokens": TOKENS, "n": [0] * 4}, **layout)


def test_a_null_is_no_empty_sequence(file):
    with pytest.raises(graphc.Error, match="row 2, column 'tokens': the value is missing"):
        read(graph(tokens=["time"]), file(*json_lines({"tokens": [[1], None, [1, 2]]})))


def test_each_batch_is_padded_to_its_longest_on_every_rank():
    g = graph(tokens=["time"])
    data = Dataset.of(read(g, {"tokens": TOKENS}), g)
    batches = [feed.inputs["tokens"].tolist() for feed in data.feeds(2, most=5)]
    assert batches == [[[3, 1], [0, 0]], [[2, 2, 4], [1, 0, 0]]]
    assert [x.inputs["tokens"].tolist() for x in data.feeds(2, share=(1, 2))] == [
        [[0, 0]],
        [[1, 0, 0]],
    ]


def tagger():
    g = graph(tokens=["time"], tags=["time"], n=[])
    tokens, tags, lengths = g.inputs.values()
    states, _ = nn.gru(nn.embedding(tokens, 9, 4), 4, lengths=lengths, bidirectional=True)
    nn.cross_entropy(nn.dense(states, 3), tags, ignore_index=-100).named("loss")
    return g


@pytest.mark.slow
def test_training_equals_that_on_rows_padded_by_hand_and_takes_two_plans(device):
    lengths = integers(1, 8, 23)
    rows = [integers(0, 9, n, seed=seed) for seed, n in enumerate(lengths)]
    tokens = np.array([np.pad(row, (0, 7 - len(row))) for row in rows])
    tags = np.where(np.arange(7) < lengths[:, None], tokens % 3, -100)
    options = {"minimize": "loss", "optimizer": optim.SGD(0.5), "batch": 4, "epochs": 2}
    options |= {"holdout": 0.25, "progress": False}
    by_hand = {"tokens": tokens, "tags": tags, "n": lengths}
    expected = graphc.train(tagger(), by_hand, on="cpu", dynamic=False, **options)
    data, g = {"tokens": rows, "tags": [row % 3 for row in rows]}, tagger()
    with counting_plans() as made:
        found = graphc.train(g, data, layout={"lengths": {"n": "tokens"}}, on=device, **options)
    assert len(made) == 2
    assert_close(found["losses"], expected["losses"], 1e-5)
    assert found["holdout"] == pytest.approx(expected["holdout"], rel=1e-5)
    assert graphc.load_data(g, {"tokens": TOKENS}, ["n"])["n"].tolist() == [2, 0, 3, 1]


def test_a_nan_in_a_sequence_is_found_in_the_data():
    g = graph(x=["time"])
    loss = graphc.mean(g.inputs["x"] * g.param("w", 1.0))
    with pytest.raises(graphc.Error, match=r"That step reads the data's 'x', at \[1, 2\]: nan"):
        graphc.train(g, {"x": [[1.0], [1, 2, np.nan]]}, minimize=loss, on="cpu", progress=False)


def test_scales_that_sequences_gave_serve_for_an_array():
    g = graph(x=["time", 2])
    loss = graphc.mean(g.inputs["x"] * g.param("w", 1.0))
    rows = [normal(3, 2), normal(5, 2)]
    options = {"layout": {"standardize": ["x"]}, "on": "cpu", "progress": False}
    graphc.train(g, {"x": rows}, minimize=loss, **options)
    joined = np.concatenate(rows)
    expected = (rows[1] - joined.mean(0)) / joined.std(0)
    assert_close(graphc.load_data(g, {"x": rows[1][None]})["x"][0], expected)


MODEL = """
graphc: 1
inputs:
  tokens: {shape: [batch, time], dtype: int32}
nodes:
  total: {op: sum, in: [tokens], axis: 1}
  doubled: {op: add, in: [tokens, tokens]}
outputs: [OUTPUT]
"""


@pytest.mark.parametrize("more", [[], ["--batch", "3"], ["--batch", "3", "--dynamic", "time=5"]])
@pytest.mark.parametrize(
    ("output", "expected"), [("total", [4, 0, 8, 1]), ("doubled", (2 * np.array(PADDED)).tolist())]
)
def test_run_takes_one_plan(output, expected, more, file, capsys):
    model, data = (
        file(MODEL.replace("OUTPUT", output), "m.yaml"),
        file(*json_lines({"tokens": TOKENS})),
    )
    with counting_plans() as made:
        assert main(["run", str(model), "--data", str(data), "--on", "cpu", "--json", *more]) == 0
    assert json.loads(capsys.readouterr().out) == {output: expected}
    assert len(made) == 1


def test_a_bound_that_the_data_exceeds_is_refused(file, capsys):
    model, data = (
        file(MODEL.replace("OUTPUT", "total"), "m.yaml"),
        file(*json_lines({"tokens": TOKENS})),
    )
    assert main(["run", str(model), "--data", str(data), "--on", "cpu", "--dynamic", "time=2"]) != 0
    assert "the size 'time' is 3, but dynamic= bounds it by 2" in capsys.readouterr().err
