"""The ONNX standard's own node tests, from the installed package."""

import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests

import graphc
from graphc import onnx_backend

# These give a result that the standard's test does not accept. docs/onnx.md lists them too.
DRAWS_LIKE_NUMPY = r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)"
# The allowance in atol and rtol that each needs.
ROUNDING = {
    r"test_dft_inverse(_opset19)?": (2e-7, 0),
    r"test_attention_4d_causal_fp16_expanded": (0, 2e-3),
    r"test_logsoftmax_small_log_probability_float16_.*_expanded.*": (1e-3, 0),
    r"test_logsoftmax_small_log_probability_float32_.*_expanded.*": (1e-7, 0),
    r"test_logsoftmax_small_log_probability_float64_.*_expanded.*": (2e-16, 0),
}
# Before 1.24 these expected what the standard's text does not say.
CORRECTED = r"test_(resize_downsample_scales_.*_align_corners|maxunpool_export_with_output_shape)"
REFUSAL = "not support|cannot convert it to 11"
SHARDS = 24


@pytest.fixture(scope="session")
def cases():
    pytest.importorskip("onnx", minversion="1.23")
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    is_old = onnx.__version__.startswith("1.23.")
    return [case for case in cases if not (is_old and re.fullmatch(CORRECTED, case.name))]


def as_arrays(data):
    is_tensor = [isinstance(each, onnx.TensorProto) for each in data]
    return [
        onnx.numpy_helper.to_array(x) if it else x for x, it in zip(data, is_tensor, strict=True)
    ]


def check(case, device, atol=0, rtol=0):
    prepared = onnx_backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        results = prepared.run(as_arrays(inputs))
        BackendTest.assert_similar_outputs(
            as_arrays(outputs), results, case.rtol + rtol, case.atol + atol
        )


def is_exception(case):
    return any(re.fullmatch(pattern, case.name) for pattern in (DRAWS_LIKE_NUMPY, *ROUNDING))


def count_passes(cases, device):
    """Every case must pass, or be refused for something that we say we lack."""
    passes, failures = 0, []
    for case in cases:
        try:
            check(case, device)
            passes += 1
        except Exception as error:
            if not (isinstance(error, graphc.Error) and re.search(REFUSAL, str(error))):
                failures.append(f"{case.name}: {error!r:.400}")
    assert not failures, "\n".join(failures)
    return passes


def sample(cases, per_op):
    """Cases of one node, spread evenly over those of each op."""
    by_op = defaultdict(list)
    for case in cases:
        graph = case.model.graph
        if (
            len(graph.node) == 1
            and not is_exception(case)
            and onnx_backend.is_compatible(case.model)
        ):
            by_op[graph.node[0].op_type].append(case)
    return [x for _, own in sorted(by_op.items()) for x in own[::-1][:: -(-len(own) // per_op)]]


@pytest.mark.parametrize("shard", range(4))
@pytest.mark.slow
def test_every_case_passes_on_the_cpu_or_is_refused(cases, shard):
    own = [case for case in cases[shard::4] if not is_exception(case)]
    assert count_passes(own, "CPU") > 0.75 * len(own)


def test_the_cases_that_miss_by_rounding_miss_by_no_more(cases):
    for pattern, allowance in ROUNDING.items():
        for case in cases:
            if re.fullmatch(pattern, case.name):
                check(case, "CPU", *allowance)


def test_the_cases_that_expect_numpys_draws_get_others_of_the_same_type(cases):
    for case in cases:
        if re.fullmatch(DRAWS_LIKE_NUMPY, case.name):
            inputs, outputs = case.data_sets[0]
            results = onnx_backend.run_model(case.model, inputs)
            assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in outputs]
            kept = inputs[0] / (1 - inputs[1]) if "dropout" in case.name else 1
            assert set(np.unique(np.round(results[0] / kept, 3))) <= {0, 1}


@pytest.mark.parametrize(
    "shard", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))]
)
def test_a_sample_on_the_emulator(cases, shard):
    own = sample(cases, per_op=1)[shard::8]
    assert count_passes(own, "emulator") > 0.75 * len(own)


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(SHARDS))
def test_a_larger_sample_on_the_gpu(cases, shard):
    own = sample(cases, per_op=2)[shard::SHARDS]
    assert count_passes(own, "CUDA") > 0.6 * len(own)
