"""Work on params alone is done once, and again when they change by any route."""

from unittest import mock

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.artifact import Use
from graphc.artifact_json import to_data
from graphc.model.transformed import TransformedParams
from tests.helpers import assert_close, normal, through_json

X = normal(6, 8)


def model():
    g = graphc.Graph()
    w = g.param("w", normal(8, 8))
    return g, g.input("x", ("batch", 8)) @ (graphc.tanh(w) * g.constant(normal(8)))


def expected(g, x=X):
    return x @ (np.tanh(g.params["w"].numpy()) * normal(8))


@pytest.fixture
def runs():
    """A mock that counts the runs of transforms."""
    real = TransformedParams.fill
    with mock.patch.object(TransformedParams, "fill", autospec=True, side_effect=real) as fill:
        yield fill


def test_it_runs_once_for_all_sizes_and_programs(runs, device):
    g, y = model()
    first, second = (graphc.compile(each, on=device) for each in (y, y + 1))
    for x in (X, X, X[:3]):
        assert_close(first(x=x), expected(g, x))
    assert_close(second(x=X), expected(g) + 1)
    assert runs.call_count == 1
    plan = first.plan(batch=6)
    assert (len(plan.kernels), len(plan.transform.kernels)) == (1, 1)
    assert "Once, and again when a param changes" in str(plan)
    assert len({code.name for code in plan.codes}) == 2
    assert plan.peak_bytes == 2 * X.nbytes + 2 * 8 * 8 * 4


def assigning(g, y, on, folder):
    g.params["w"] = normal(8, 8, seed=1)


def restoring(g, y, on, folder):
    other, _ = model()
    other.params["w"] = normal(8, 8, seed=2)
    other.save(folder / "w.safetensors")
    g.restore(folder / "w.safetensors")


def training(g, y, on, folder):
    graphc.compile(y.sum(), updates=optim.SGD(0.5).minimize(y.sum()), on=on)(x=X)


def training_in_a_loop(g, y, on, folder):
    graphc.compile(y.sum(), updates=optim.SGD(0.5).minimize(y.sum()), on=on).loop(x=[X, X])


def training_elsewhere(g, y, on, folder):
    updates = optim.SGD(0.5).minimize(y.sum())
    graphc.compile(y.sum(), updates=updates, on="cpu/2", parallel="data")(x=X)


@pytest.mark.parametrize(
    "change", [assigning, restoring, training, training_in_a_loop, training_elsewhere]
)
def test_it_runs_again_when_a_param_changes(change, runs, device, tmp_path):
    g, y = model()
    program = graphc.compile(y, on=device)
    before, wanted = program(x=X), expected(g)
    change(g, y, device, tmp_path)
    after = [program(x=X) for _ in range(2)]
    assert_close(before, wanted)
    assert not np.allclose(after[0], wanted)
    assert_close(after[1], expected(g))
    assert runs.call_count == 2


def test_a_step_transforms_only_what_it_does_not_train(runs, device):
    g, y = model()
    loss = (y * g.param("gain", np.float32(1))).sum()
    step = graphc.compile(loss, updates={"gain": g["gain"] + 1}, on=device)
    assert_close([float(step(x=X)) for _ in range(3)], expected(g).sum() * np.arange(1, 4), 1e-5)
    assert runs.call_count == 1


def test_a_result_is_computed_afresh_in_every_call():
    g, _ = model()
    assert graphc.compile(g["w"] @ g["w"], on="cpu").plan().transform is None


def test_it_is_left_out_where_memory_is_short():
    g, y = model()
    roomy = graphc.compile(y, on="cpu").plan(batch=6)
    with mock.patch.object(graphc.contexts("cpu")[0], "memory_limit", 2 * roomy.peak_bytes - 1):
        program = graphc.compile(y, on="cpu")
        assert program.plan(batch=6).transform is None
        assert_close(program(x=X), expected(g))


def test_the_artifact_holds_the_transform_and_its_constants():
    _, y = model()
    artifact = (
        graphc.compile(y + y.graph.constant(normal(8, seed=3)), on="cpu")
        .plan(batch=6)
        .to_artifact()
    )
    again = through_json(artifact)
    assert to_data(again) == to_data(artifact)
    assert again.transform.nbytes(use=Use.CONSTANTS) > 0


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_products_of_one_operand_merge(precision, bias, device):
    def attended(x, g):
        layers = (nn.dense(x, 32, bias=bias, bias_init="normal", name=name) for name in "qkv")
        return nn.attention(*(graphc.swapaxes(y.reshape(2, 9, 4, 8), 1, 2) for y in layers))

    x, g = normal(2, 9, 16), graphc.Graph()
    y = attended(g.input("x", x.shape), g)
    program = graphc.compile(y, on=device, precision=precision)
    assert str(program.plan()).partition("Once")[0].count("GEMM") == 1
    with mock.patch("graphc.kernels.gemm.merging._pays", return_value=False):
        apart = graphc.compile(y, on="cpu", precision=precision)(x=x)
    assert_close(program(x=x), apart, 1e-2 if precision == "bfloat16" else None)
