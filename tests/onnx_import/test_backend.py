import unittest
import warnings

import numpy as np
import pytest
from onnx import helper
from onnx.backend.test import BackendTest

import graphc
from graphc import onnx_backend
from tests.helpers import normal
from tests.onnx_import.models import parse, saved


@pytest.fixture
def graphs(monkeypatch):
    """Those that the backend has compiled."""
    made, compile = [], onnx_backend.compile
    monkeypatch.setattr(
        onnx_backend,
        "compile",
        lambda x, **options: made.append(x[0].graph) or compile(x, **options),
    )
    return made


def test_the_standards_runner_drives_it():
    with warnings.catch_warnings(action="ignore"):
        tests = BackendTest(onnx_backend).include(
            "test_(abs|reshape_one_dim|single_relu_model)_cpu"
        )
    result = tests.test_suite.run(unittest.TestResult())
    assert result.wasSuccessful()
    assert result.testsRun - len(result.skipped) == 3


def test_one_graph_serves_all_sizes(graphs, tmp_path):
    model = parse("(float[N, 2] x) => (y) { y = Mul(x, w) }", w=np.float32([1, 2]))
    prepared = onnx_backend.prepare(saved(model, tmp_path))
    assert prepared.run(np.ones((1, 2)))["y"].tolist() == [[1, 2]]
    assert prepared.run({"x": [[2, 2]] * 2}).y.tolist() == [[2, 4]] * 2
    assert len(graphs) == 1


def test_only_the_inputs_that_decide_a_shape_are_specialised(graphs):
    prepared = onnx_backend.prepare(
        parse("(float[N, 3] x, int64[1] a) => (y) { y = ReduceSum(x, a) }")
    )
    for seed, axis in enumerate([0, 1, 0, 1]):
        x = normal(2 + seed, 3, seed=seed)
        np.testing.assert_allclose(prepared.run([x, [axis]])[0], x.sum(axis, keepdims=True), 1e-5)
    assert [list(graph.inputs) for graph in graphs] == [["x"], ["x"]]


def test_sizes_may_differ_in_name_broadcast_or_be_undeclared():
    for declared in ("float[A] x, float[B] y", "float[?] x, float[?] y", "float[] x, float[] y"):
        prepared = onnx_backend.prepare(parse(f"({declared}) => (z) {{ z = Add(x, y) }}"))
        assert prepared.run([[1, 2], [3, 4]])[0].tolist() == [4, 6]
        assert prepared.run([[1, 2], [3]])[0].tolist() == [4, 5]
        with pytest.raises(graphc.Error, match="do not broadcast"):
            prepared.run([[1, 2], [3, 4, 5]])


def test_an_input_with_a_default_may_be_given_by_name():
    model = parse("(float[2] x, float[2] w) => (y) { y = Mul(x, w) }", w=np.float32([1, 2]))
    prepared = onnx_backend.prepare(model)
    assert prepared.run([[1, 1]])[0].tolist() == [1, 2]
    assert prepared.run({"x": [1, 1], "w": [3, 4]})[0].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], r"got 0 inputs, and the model takes \['i'\]"),
        ({}, "'i' is missing"),
        ({"i": [0], "j": [0]}, "unknown input 'j'"),
        ([[[0]]], r"input 'i': got shape \(1, 1\), and the model declares \(\?\)"),
        ([[0.5]], "input 'i': 0.5 at .* cannot be held in int64"),
        ([[2]], r"node 'y' \(Gather\): an index is out of range"),
    ],
)
def test_bad_inputs_leave_it_usable(inputs, message):
    model = parse("(int64[N] i) => (y) { y = Gather(w, i) }", w=np.float32([5, 6]))
    prepared = onnx_backend.prepare(model)
    with pytest.raises(graphc.Error, match=message):
        prepared.run(inputs)
    assert prepared.run([[1]])[0].tolist() == [6]


def test_one_node():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert onnx_backend.run_node(node, [np.float32([1, 3]), np.float32(2)])[0].tolist() == [1, 2]


def test_devices():
    assert all(map(onnx_backend.supports_device, ["CPU", "CPU:0", "emulator", "cpu/2"]))
    assert not any(map(onnx_backend.supports_device, ["CUDA:99", "TPU"]))
    assert not onnx_backend.is_compatible(parse("(float[2] x) => (y) { y = NonZero(x) }"))
