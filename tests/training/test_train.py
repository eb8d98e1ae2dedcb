import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.training.dataset import Dataset
from graphc.training.files import read_arrays, write_arrays
from tests.helpers import normal, to_numpy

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


def test_the_holdout_is_never_trained_on():
    g = graphc.Graph()
    seen, row = g.param("seen", np.zeros(50, "float32")), g.input("row", ("batch",), "int32")
    report = {"seen": graphc.mean(seen[row])}
    options = {"minimize": -graphc.sum(seen[row]), "optimizer": optim.SGD(1), "report": report}
    assert train(g, {"row": np.arange(50)}, holdout=0.2, epochs=2, **options)["holdout"] == {
        "seen": 0
    }
    assert sorted(g.params["seen"].numpy()) == [0] * 10 + [2] * 40


def test_a_resumed_run_ends_with_the_same_bits(tmp_path):
    whole, resumed, path = regression(), regression(), tmp_path / "weights"
    expected = train(whole, epochs=4)
    train(regression(), epochs=2, out=path, resume=True)
    assert train(resumed, epochs=4, out=path, resume=True)["losses"] == expected["losses"]
    np.testing.assert_equal(to_numpy(dict(resumed.params)), to_numpy(dict(whole.params)))


def test_data_on_a_device_gives_the_same_batches(cuda_device):
    on_host, order = Dataset.of(DATA, regression(), ["x", "y"]), np.arange(50)[::-1]
    on_device = on_host.moved_to(*graphc.contexts(cuda_device))
    actual = [(*run[:2], to_numpy(run[2])) for run in on_device.runs(7, 5, order)]
    np.testing.assert_equal(actual, list(on_host.runs(7, 5, order)))
    assert [batch["y"].shape[: 1 + stacked] for _, stacked, batch in actual] == [
        (4, 7),
        (3, 7),
        (1,),
    ]


@pytest.mark.gpu
def test_data_that_fits_stays_on_the_gpu():
    kept = Dataset.of(DATA, regression(), ["x", "y"]).kept_on(*graphc.contexts("cuda:0"))
    assert all(batch["x"].context.name == "cuda:0" for *_, batch in kept.runs(16, 2, np.arange(50)))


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
    ],
)
def test_mistakes(options, message):
    with pytest.raises(graphc.Error, match=message):
        train(regression(), **options)


def test_data_files(tmp_path):
    write_arrays(tmp_path / "a.npz", {"file": X, "half": X.astype("bfloat16")})
    write_arrays(tmp_path / "a.npy", {"x": X})
    np.testing.assert_equal(read_arrays(tmp_path / "a.npz", ["file"]), {"file": X})
    np.testing.assert_equal(read_arrays(tmp_path / "a.npy", ["any"]), {"any": X})
    assert read_arrays(tmp_path / "a.npz", ["half"])["half"].dtype == "float32"
    np.savez(tmp_path / "pickle.npz", x=np.array([{}]))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:300])
    (tmp_path / "text.npz").write_text("1,2,3")
    for name, wanted, message in [
        ("a.npz", ["x"], "no array named 'x'; it has 'file', 'half'"),
        ("a.npy", ["x", "y"], "holds one array"),
        ("pickle.npz", ["x"], "Object arrays cannot be loaded"),
        ("cut.npz", ["x"], "cannot read"),
        ("text.npz", ["x"], "neither"),
        ("absent.npz", ["x"], "No such file"),
    ]:
        with pytest.raises(graphc.Error, match=message):
            read_arrays(tmp_path / name, wanted)
