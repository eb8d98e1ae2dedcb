import os

import numpy as np
import pytest
import safetensors.numpy

import graphc
from graphc import nn, optim
from graphc.ir import dtypes
from tests.helpers import normal, to_numpy


def model(on="cpu", seed=0, units=3):
    g = graphc.Graph(seed)
    loss = graphc.mean(nn.dropout(nn.dense(g.input("x", (8, 4)), units, name="out")) ** 2)
    step = graphc.compile(loss, updates=optim.Adam(0.1).minimize(loss), on=on)
    return g, lambda count: [float(step(x=normal(8, 4))) for _ in range(count)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_a_restored_run_continues_to_the_bit(device, path):
    (g, run), (fresh, run_fresh) = model(device), model(device, seed=1)
    run(3)
    g.save(path)
    assert fresh.restore(path) == []
    assert run_fresh(3) == run(3)
    assert {"out.weight", "optimizer/out.weight/mean", "random/random_0"} < set(
        safetensors.numpy.load_file(path)
    )


def test_every_type_and_rank_is_kept(path):
    def graph(number):
        g = graphc.Graph()
        for dtype in dtypes.ALL:
            for shape in [(), (0, 2), (2, 3)]:
                g.param(f"{dtype}{shape}", np.full(shape, number, dtype))
        return g

    graph(1).save(path)
    (restored := graph(0)).restore(path)
    for name, expected in to_numpy(dict(graph(1).params)).items():
        np.testing.assert_array_equal(restored.params[name], expected, strict=True)


def test_optimizer_state_is_optional_on_both_sides(path):
    g, run = model()
    run(2)
    g.save(path)
    bare = graphc.Graph()
    nn.dense(bare.input("x", (8, 4)), 3, name="out")
    bare.restore(path)
    np.testing.assert_array_equal(bare.params["out.bias"], g.params["out.bias"])
    bare.save(path)
    fresh, run_fresh = model()
    for each in (g, fresh):
        each.restore(path)
    assert run(2) == run_fresh(2)


def test_a_mismatch_is_refused_whole_unless_asked(path):
    g = graphc.Graph()
    g.param("out.weight", np.ones((4, 3), "float32"))
    g.param("out.bias", np.ones(5, "float32"))
    g.param("extra", 1.0)
    g.save(path)
    other, _ = model()
    before = other.params["out.weight"].numpy()
    with pytest.raises(
        graphc.Error, match=r"'out.bias' is float32\[5\] in the file, but float32\[3\]"
    ):
        other.restore(path)
    np.testing.assert_array_equal(other.params["out.weight"], before)
    assert sorted(other.restore(path, strict=False)) == ["extra", "out.bias"]
    assert other.params["out.weight"].numpy().min() == 1


def test_files_that_cannot_be_used(path):
    g, _ = model()
    with pytest.raises(graphc.Error, match="no such file"):
        g.restore(path)
    g.save(path)
    with pytest.raises(graphc.Error, match="cannot write"):
        g.save(path / "below")
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(graphc.Error, match="not a whole safetensors file"):
        g.restore(path)
    safetensors.numpy.save_file({}, path, {"graphc": "2"})
    with pytest.raises(graphc.Error, match="has format 2"):
        g.restore(path)


def test_a_file_cut_anywhere_is_refused_by_the_tensors_name(path):
    safetensors.numpy.save_file({"a": np.ones(4, "float32"), "b": np.ones(2, "float32")}, path)
    whole, g = path.read_bytes(), graphc.Graph()
    g.param("a", shape=4), g.param("b", shape=2)
    for lost in range(1, len(whole) + 1):
        path.write_bytes(whole[:-lost])
        where = "the tensor 'b'" if lost <= 8 else "the tensor 'a'" if lost <= 24 else "its header"
        with pytest.raises(graphc.Error, match=f"ends within {where}"):
            g.restore(path)
    assert not g.params["a"].numpy().any()


def test_pytorchs_count_of_batches_is_passed_over(path):
    tensors = {"norm.weight": np.ones(2, "float32"), "norm.num_batches_tracked": np.array(7)}
    safetensors.numpy.save_file(tensors, path)
    (g := graphc.Graph()).param("norm.weight", shape=2)
    assert (g.restore(path), g.params["norm.weight"].numpy().tolist()) == ([], [1, 1])


def test_saving_keeps_a_files_mode_and_never_replaces_what_is_no_file(path, tmp_path):
    g, _ = model()
    path.touch(0o600)
    g.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(graphc.Error, match="not a regular file"):
        g.save(tmp_path / "pipe")
