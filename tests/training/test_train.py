from unittest import mock

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.model.runner import Runner
from graphc.training import epoch
from graphc.training.data.dataset import Dataset
from graphc.training.data.streaming import streamed
from tests.helpers import counting_plans, normal, to_numpy

X = normal(50, 3)
DATA = {"x": X, "y": X @ [[1], [2], [3]]}


def regression():
    g = graphc.Graph()
    x, y = g.input("x", ("batch", 3)), g.input("y", ("batch", 1))
    nn.mse_loss(nn.dense(nn.dropout(x, 0.01), 1, name="out"), y).named("loss")
    graphc.mean(x).named("mean")
    return g


def train(g, data=DATA, **options):
    defaults = {"minimize": "loss", "optimizer": optim.SGD(0.05, 0.5), "batch": 16, "on": "cpu"}
    return graphc.train(g, data, progress=False, **defaults | options)


def test_training_learns_and_reports_over_uneven_batches(device):
    g = regression()
    result = train(g, holdout=DATA, report=["mean", g["loss"]], epochs=20, on=device)
    np.testing.assert_allclose(g.params["out.weight"].numpy().ravel(), [1, 2, 3], atol=0.2)
    assert result["holdout"]["mean"] == pytest.approx(X.mean(), rel=1e-5)
    assert result["holdout"]["loss"] < 0.1 < result["losses"][0]


def test_a_leftover_batch_compiles_nothing_more(device):
    with counting_plans() as made:
        found = train(regression(), holdout=0.38, batch=7, epochs=2, on=device)
    assert len([x for x in made if "chosen" not in x.bounds]) == 2  # the step, and the report
    assert len(made) <= 3
    exact = train(regression(), holdout=0.38, batch=7, epochs=2, dynamic=False)
    assert found["losses"] == pytest.approx(exact["losses"], rel=1e-5)
    assert found["holdout"] == pytest.approx(exact["holdout"], rel=1e-5)


@pytest.mark.parametrize("dynamic", [None, False])
def test_the_step_and_the_report_are_planned_before_anything_is_loaded(dynamic, cuda_device):
    def noting(name):
        method = getattr(Runner, name)

        def noted(*arguments):
            order.append(name)
            return method(*arguments)

        return mock.patch.object(Runner, name, noted)

    order = []
    with noting("_schedule_to_load"), noting("_load"):
        train(regression(), holdout=0.2, batch=10, epochs=2, on=cuda_device, dynamic=dynamic)
    assert order[:3] == ["_schedule_to_load", "_schedule_to_load", "_load"]
    assert order.count("_schedule_to_load") == order.count("_load")  # so neither was in vain


def test_the_holdout_is_never_trained_on():
    g = graphc.Graph()
    seen, row = g.param("seen", np.zeros(50, "float32")), g.input("row", ("batch",), "int32")
    report = {"seen": graphc.mean(seen[row])}
    options = {"minimize": -graphc.sum(seen[row]), "optimizer": optim.SGD(1), "report": report}
    assert train(g, {"row": np.arange(50)}, holdout=0.2, epochs=2, **options)["holdout"] == {
        "seen": 0
    }
    assert sorted(g.params["seen"].numpy()) == [0] * 10 + [2] * 40


def test_data_on_a_device_gives_the_same_batches(cuda_device):
    on_host = Dataset.of(DATA, regression()).part(np.arange(50)[::-1])
    on_device = on_host.moved_to(*graphc.contexts(cuda_device))
    actual = [(*feed[:2], to_numpy(feed.inputs)) for feed in on_device.feeds(7, 5)]
    np.testing.assert_equal(actual, list(on_host.feeds(7, 5)))
    shapes = [batch["y"].shape[: 1 + stacked] for _, stacked, batch in actual]
    assert shapes == [(4, 7), (3, 7), (1, 1)]
    np.testing.assert_array_equal(actual[1][2]["x"][0], X[::-1][28:35])


@pytest.mark.gpu
def test_data_that_fits_stays_on_the_gpu():
    kept = Dataset.of(DATA, regression()).kept_on(*graphc.contexts("cuda:0"))
    assert all(feed.inputs["x"].context.name == "cuda:0" for feed in kept.feeds(16, 2))


def test_streamed_data_gives_the_bits_of_data_on_the_device(cuda_device, monkeypatch):
    monkeypatch.setattr(epoch, "_BYTES_A_CALL", 2 * 5 * 16)  # two steps to a call
    results = []
    for keep in (Dataset.moved_to, lambda data, context: data):
        monkeypatch.setattr(Dataset, "kept_on", keep)
        losses = train(g := regression(), batch=5, epochs=3, on=cuda_device)["losses"]
        results.append((losses, to_numpy(dict(g.params))))
    np.testing.assert_equal(*results)


@pytest.mark.gpu
def test_a_streamed_batch_arrives_while_the_one_before_computes():
    g, (context,) = graphc.Graph(), graphc.contexts("cuda:0")
    x = g.input("x", ("batch", 4096))
    slow, _ = graphc.scan(lambda h, _: (graphc.tanh(h @ x.T) @ x, None), x, None, length=100)
    program = graphc.compile([x.sum(), slow.sum()], on=context)
    rows = np.repeat(np.arange(6, dtype="float32"), 4096)[:, None] * np.ones(4096, "float32")
    results, overlaps = [], []
    for feed in streamed(Dataset.of({"x": rows}, g).feeds(4096), context):
        feed.inputs["x"].sync()
        overlaps += [not previous[1].ready() for previous in results[-1:]]
        results.append(program(feed.inputs))
    assert [float(total) for total, _ in results] == [n * 4096**2 for n in range(6)]
    assert any(overlaps)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "needs `data`"),
        ({"data": {"x": X}}, "input 'y' .* missing"),
        ({"data": DATA | {"x": X[1:]}}, "'x' has 49, 'y' has 50"),
        ({"data": DATA | {"x": X[:, :2]}}, r"got shape \(50, 2\)"),
        ({"holdout": 1.5}, "a share from 0"),
        ({"holdout": 0.001}, "none to hold out"),
        ({"batch": 0}, "batch must be at least 1"),
        ({"report": ["x"]}, "only one number"),
        ({"resume": True}, "name the checkpoint"),
        ({"out": "."}, "not a regular file"),
        ({"out": "same", "log": "./same"}, "a file of their own"),
        ({"plot": "curve.gif"}, "must end in .png"),
        ({"layout": {"standardise": ["x"]}}, "did you mean 'standardize'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(graphc.Error, match=message):
        train(regression(), **options)
