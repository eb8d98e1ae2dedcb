"""One-hot columns take memory for their rows, and not for every category in every row."""

import tracemalloc

import numpy as np
import pytest

import graphc
from graphc import nn
from graphc.training.data import sparse
from graphc.training.data.reading import load_data
from tests.helpers import ROOT, run_python, to_numpy


def model(width):
    g = graphc.Graph()
    g.outputs = {"out": nn.dense(g.input("x", ("batch", width)), 1)}
    nn.mse_loss(g.outputs["out"], g.input("y", ("batch", 1))).named("loss")
    return g


def shops(path, rows, count):
    path.write_text("shop,size,y\n" + "".join(f"s{n % count:04},{n},1\n" for n in range(rows)))
    return path


@pytest.mark.parametrize("standardize", [False, True])
def test_training_gives_the_bits_of_the_dense_array(device, tmp_path, standardize):
    path, (table, dense) = shops(tmp_path / "a.csv", 40, 7), (model(8), model(8))
    options = {"minimize": "loss", "batch": 10, "on": device, "progress": False}
    graphc.train(table, path, layout={"standardize": standardize}, **options)
    size = np.arange(40.0)
    size = (size - size.mean()) / size.std() if standardize else size
    x = np.column_stack([np.eye(7)[np.arange(40) % 7], size]).astype("float32")
    np.testing.assert_array_equal(load_data(table, path)["x"], x, strict=True)
    graphc.train(dense, {"x": x, "y": np.ones((40, 1))}, **options)
    np.testing.assert_equal(to_numpy(dict(table.params)), to_numpy(dict(dense.params)))


def test_scales_that_were_measured_on_arrays_apply_to_one_hot_columns(tmp_path):
    x, g = np.column_stack([np.eye(3)[np.arange(9) % 3], np.arange(9)]), model(4)
    options = {"minimize": "loss", "epochs": 0, "on": "cpu", "layout": {"standardize": True}}
    graphc.train(g, {"x": x, "y": np.ones((9, 1))}, **options)
    g.train_options["layout"] = {"columns": {"x": ["shop", "size"]}}
    g.train_options["layout"]["categorical"] = {"shop": ["s0000", "s0001", "s0002"]}
    found = load_data(g, shops(tmp_path / "a.csv", 9, 3))["x"]
    np.testing.assert_allclose(found, (x - x.mean(0)) / x.std(0), rtol=1e-6)


def test_training_data_is_never_dense(tmp_path):
    path, layout = shops(tmp_path / "a.csv", 200_000, 5000), {"standardize": True}
    tracemalloc.start()
    try:
        graphc.train(model(5001), path, minimize="loss", layout=layout, epochs=0, on="cpu")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200_000 * 400


def test_a_large_dense_array_names_its_column(tmp_path, monkeypatch):
    path, g = shops(tmp_path / "a.csv", 40, 7), model(8)
    graphc.train(g, path, minimize="loss", epochs=0, on="cpu")
    expected = load_data(g, path)["x"]
    monkeypatch.setattr(sparse, "LARGE_BYTES", 1000)
    with pytest.warns(UserWarning, match=r"column 'shop' has 7 categories, so 40 .* 1.2 KiB"):
        np.testing.assert_array_equal(load_data(g, path)["x"], expected)


@pytest.mark.slow
def test_one_that_does_not_fit_is_an_error(tmp_path):
    script = """
        import resource, sys, graphc
        from tests.training.test_categories import model
        graphc.train(g := model(20001), sys.argv[1], minimize="loss", epochs=0, on="cpu")
        resource.setrlimit(resource.RLIMIT_AS, (12 << 30, 12 << 30))
        graphc.load_data(g, sys.argv[1])
    """
    done = run_python(shops(tmp_path / "a.csv", 200_000, 20000), script=script, cwd=ROOT)
    assert "Error: there is not enough memory" in done.stderr
    assert "column 'shop' has 20000 categories" in done.stderr
