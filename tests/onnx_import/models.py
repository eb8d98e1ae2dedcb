"""Small models, written in ONNX's text syntax, and ONNX Runtime's results for them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import graphc
from tests.helpers import assert_close


def parse(text, opset=18, **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    model = parser.parse_model(f"{header} model {text}")
    arrays = (numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    model.graph.initializer.extend(arrays)
    return model


def saved(model, folder, **options):
    onnx.save(model, path := folder / "model.onnx", **options)
    return path


def assert_agrees(path, feeds, on="cpu", tolerance=1e-5, dynamic=None, **options):
    """One loaded graph must give ONNX Runtime's outputs for each of the feeds."""
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    graph = graphc.load(path, **options)
    program = graphc.compile(graph.outputs, on=on, dynamic=dynamic)
    for feed in feeds:
        results = program(feed)
        for (name, ours), theirs in zip(results.items(), session.run(None, feed), strict=True):
            assert ours.dtype == theirs.dtype, name
            assert_close(ours, theirs, tolerance, name)
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, err_msg=name)
    return graph
