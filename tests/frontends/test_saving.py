"""`save_model`: what is loaded again gives the same bits."""

import json

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from tests.helpers import EXAMPLES, normal, run_python, to_numpy


def reloaded(g, folder, **outputs):
    graphc.save_model(g, folder / "model.yaml", outputs=outputs or None)
    return graphc.load(folder / "model.yaml")


def assert_same(outputs, copy, training=False, **inputs):
    assert list(copy.outputs) == list(outputs)
    results = (
        graphc.compile(x, on="cpu", training=training)(inputs) for x in (copy.outputs, outputs)
    )
    for ours, theirs in zip(*(to_numpy(list(x.values())) for x in results), strict=True):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (
            theirs.dtype,
            theirs.shape,
            theirs.tobytes(),
        )


def test_a_trained_net_with_named_sizes_goes_on_where_it_was(tmp_path):
    g = graphc.Graph(seed=3)
    x = nn.batch_norm(nn.conv2d(g.input("x", ("batch", 2, "height", 6)), 4, 3, stride=2))
    x = nn.dropout(x[:, :, 1:].reshape(x.shape[0], -1, 4) * normal(4))
    y = nn.dense(nn.lstm(x, 5, bidirectional=True)[0].mean(1), 3)
    graphc.compile(y, updates=optim.Adam().minimize(y.sum()), on="cpu")(x=normal(4, 2, 9, 6))
    copy = reloaded(g, tmp_path, y=y)
    assert list(copy.params) == list(g.params) and len(copy.dag) < len(g.dag) / 2
    for training, height in (True, 7), (False, 12):
        assert_same({"y": y}, copy, training, x=normal(3, 2, height, 6))


def test_control_flow_sorts_and_awkward_constants(tmp_path):
    x = graphc.Graph().input("x", ("n",))
    awkward = np.array([np.nan, -np.inf, -0.0, 1e-40]).astype("bfloat16")
    outputs = {
        "halved": graphc.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x),
        "chosen": graphc.cond(x[0] > 0, graphc.sort, lambda x: x + np.inf, x),
        "constant": x.graph.constant(awkward),
        "count": x.graph.constant(x.shape[0] * 2 - 1),
        "x": x,
    }
    assert_same(outputs, reloaded(x.graph, tmp_path, **outputs), x=np.float32([3, 9, 1]))


@pytest.mark.parametrize(
    "name", ["1e3", "TrUe", "a: b", "$x", "#", "größe 🙂", "<<", "a\nb", "size"]
)
def test_names_stay_text(name, tmp_path):
    g = graphc.Graph()
    outputs = {f"{name}!": g.input(name, (2,)) * g.param(f"{name}.w", normal(2))}
    if name == "<<":
        with pytest.raises(graphc.Error, match="<<"):
            reloaded(g, tmp_path, **outputs)
        assert list(tmp_path.iterdir()) == []
    else:
        assert_same(outputs, reloaded(g, tmp_path, **outputs), **{name: normal(2)})


def test_params_keep_their_flags(tmp_path):
    g = graphc.Graph()
    g.param("frozen", normal(2), trainable=False)
    g.param("cache", first := normal(3), persistent=False)
    g.params["cache"] = np.zeros(3)
    copy = reloaded(g, tmp_path)
    assert not copy.variables["frozen"].trainable and not copy.variables["cache"].persistent
    assert copy.params["cache"].tolist() == first.tolist()


def test_a_pytorch_model_runs_from_the_command_line(tmp_path):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    )
    model[2].weight, x = model[0].weight, torch.randn(3, 4)
    g = graphc.from_torch(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    copy = reloaded(g, tmp_path)
    assert set(copy.params) == set(model.state_dict())
    np.savez(tmp_path / "data.npz", input=x)
    done = run_python(
        "-m", "graphc", "run", "model.yaml", "--data", "data.npz", "--json", cwd=tmp_path
    )
    np.testing.assert_allclose(
        json.loads(done.stdout)["output"], model.eval()(x).detach(), atol=1e-6
    )
    assert_same(g.outputs, copy, True, input=x)


def test_a_model_file_of_blocks_is_saved_too(tmp_path):
    g = graphc.load(EXAMPLES / "convnet.yaml")
    assert_same(g.outputs, reloaded(g, tmp_path), image=normal(2, *g.inputs["image"].shape[1:]))


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("model.safetensors", "gone.safetensors", "model.yaml:3: weights: .*gone.safetensors"),
        ("model.constants", "gone", "model.yaml:4: constants: .*gone"),
        ("{array: array_0}", "{array: array_9}", "value: unknown array 'array_9'"),
        ('["*", 2, n]', '["*", 2]', "expected a size"),
        ("outputs:", "tied: {v: u}\noutputs:", "v: unknown param 'u'"),
    ],
)
def test_a_damaged_model_names_its_fault(old, new, problem, tmp_path):
    g = graphc.Graph()
    reloaded(
        g, tmp_path, y=(g.input("x", ("n", 2)) * g.param("w", normal(2)) + normal(2)).reshape(-1)
    )
    text = (tmp_path / "model.yaml").read_text()
    assert old in text
    (tmp_path / "model.yaml").write_text(text.replace(old, new))
    with pytest.raises(graphc.Error, match=problem):
        graphc.load(tmp_path / "model.yaml")


def test_bad_arguments(tmp_path):
    x = graphc.Graph().input("x", (2,))
    for path, outputs, problem in [
        ("model.onnx", None, "must end in .yaml"),
        ("model.yaml", {"x": x + 1}, "name of another value"),
        ("model.yaml", {"y": graphc.Graph().zeros(1)}, "not a value of this graph"),
    ]:
        with pytest.raises(graphc.Error, match=problem):
            graphc.save_model(x.graph, tmp_path / path, outputs=outputs)
