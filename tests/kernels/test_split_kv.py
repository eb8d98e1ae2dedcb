"""Attention for a few queries, in splits of the keys."""

import numpy as np
import pytest

import graphc
from graphc import nn
from graphc.ops.attention import fused_attention
from tests.helpers import TOLERANCES, assert_close, declare, normal, plan_of


def softmax_attention(q, k, v, is_seen):
    q, k, v = (x.astype("float64") for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    weights = np.where(is_seen, np.exp(q @ k.mT / q.shape[3] ** 0.5), 0)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def arrays(heads, queries, keys, size, dtype, key_heads=2):
    shapes = [(heads, queries), (key_heads, keys), (key_heads, keys)]
    return [normal(3, *x, size, dtype=dtype, seed=n) for n, x in enumerate(shapes)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "size"), [(8, 1, 300, 64), (2, 3, 77, 20), (8, 9, 520, 128)]
)
def test_each_row_to_its_own_length(heads, queries, keys, size, dtype, device):
    qkv, lengths = arrays(heads, queries, keys, size, dtype), np.int32([keys, 0, keys // 2])
    (*values, given), feed = declare(*qkv, lengths)
    program = graphc.compile(nn.attention(*values, lengths=given), on=device)
    expected = softmax_attention(*qkv, np.arange(keys) < lengths[:, None, None, None])
    assert_close(program(feed).numpy(), expected, min(TOLERANCES[dtype], 5e-3))
    assert "in splits of" in str(program.plan())


def test_splits_that_a_mask_hides_are_not_read(cuda_device):
    q, k, v = arrays(4, 2, 512, 32, "float16")
    is_seen = abs(np.arange(512) - np.array([190, 200])[:, None]) < 40
    expected = softmax_attention(q, k, v, is_seen)
    k[:, :, 256:] = v[:, :, :128] = np.nan
    values, feed = declare(q, k, v, is_seen)
    assert_close(
        graphc.compile(nn.attention(*values), on=cuda_device)(feed).numpy(), expected, 2e-3
    )


def test_a_causal_mask_and_the_logsumexp(device):
    q, k, v = qkv = arrays(2, 4, 130, 16, "float32")
    values, feed = declare(*qkv, np.zeros((3, 2, 4, 130), "float32"), np.int32([130] * 3))
    outputs = [fused_attention(values, x, 0.25, True) for x in ("output", "normalizer")]
    output, lse = graphc.compile(outputs, on=device)(feed)
    assert_close(output.numpy(), softmax_attention(q, k, v, is_seen := np.tri(4, 130, dtype=bool)))
    assert_close(lse.numpy(), np.log((np.exp(q @ k.mT / 4) * is_seen).sum(-1)))


def test_a_very_long_cache_has_longer_splits(cuda_device):
    qkv = [x[:1] for x in arrays(1, 1, 8200, 16, "bfloat16", key_heads=1)]
    values, feed = declare(*qkv)
    program = graphc.compile(nn.attention(*values), on=cuda_device)
    assert_close(program(feed).numpy(), softmax_attention(*qkv, True), 5e-3)
    assert "splits of 256 keys" in str(program.plan())


def test_written_out_attention_for_one_query_is_recognized():
    def written_out(q, k, v):
        return graphc.softmax(q @ k.mT / 8) @ v

    assert "in splits" in str(plan_of(written_out, *arrays(2, 1, 256, 64, "float32")))
