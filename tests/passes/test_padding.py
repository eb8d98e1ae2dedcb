from unittest import mock

import pytest

import graphc
from graphc import nn
from graphc.kernels.gemm import padding
from tests.helpers import assert_close, evaluate, integers, normal, plan_of


def model(x, table, bias, extra, labels):
    logits = graphc.log(abs(x @ table.T)) + bias + extra  # the padding is not finite
    loss = nn.cross_entropy(logits, labels)
    return [loss, logits, logits.min(-1), *graphc.grad(loss, [x, table, bias])]


@pytest.mark.parametrize("words", [21, 259])
def test_padding_changes_no_result(words, device):
    shapes = (2, 6, 8), (words, 8), (words,), (2, 6, words)
    arrays = [*(normal(*shape, dtype="float64") for shape in shapes), integers(0, words, 2, 6)]
    expected = evaluate(model, *arrays)
    with mock.patch.multiple(padding, _LEAST_ELEMENTS=1, _LEAST_LENGTH=9):
        assert f"12 rows of {words + 3 + 2 * (words > 21)}" in str(plan_of(model, *arrays))
        for actual, wanted in zip(evaluate(model, *arrays, on=device), expected, strict=True):
            assert_close(actual, wanted, 1e-12)


def test_a_product_that_is_only_returned_is_not_padded():
    plan = plan_of(
        graphc.matmul, normal(2048, 64, dtype="float16"), normal(1001, 64, dtype="float16").T.copy()
    )
    assert "2048 x 64 x 1001" in str(plan)
