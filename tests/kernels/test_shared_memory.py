"""Python counts shared memory, and a `static_assert` holds the count to the header's layout."""

from contextlib import nullcontext

import pytest

import graphc
from graphc import nn
from graphc.kernels.attention.config import AttentionConfig
from graphc.kernels.gemm.direct import DirectConfig
from graphc.kernels.gemm.fma import FmaConfig
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.gemm.tall import TallConfig
from graphc.kernels.gemm.tensor_cores import MmaConfig, WgmmaConfig
from graphc.kernels.reduce.config import ReduceConfig
from graphc.kernels.sort.merge import MergeConfig
from graphc.kernels.sort.radix import RadixConfig
from graphc.kernels.sort.tiles import TileConfig
from tests.helpers import evaluate, normal
from tests.kernels.forcing import forcing


def gemm(x):
    return x @ x


def attention(x):
    return nn.attention(x, x, x)


def scatter(x):
    ids = x[:, 0].astype("int32")
    return graphc.grad(graphc.sum(x[ids] ** 2), [x])


CASES = {
    "fma": (FmaConfig, Engine.FMA, gemm, (64, 64), "float32"),
    "direct": (DirectConfig, Engine.DIRECT, gemm, (64, 64), "float16"),
    "tall": (TallConfig, Engine.TALL, gemm, (64, 64), "float16"),
    "mma": (MmaConfig, Engine.MMA, gemm, (64, 64), "float16"),
    "wgmma": (WgmmaConfig, Engine.WGMMA, gemm, (64, 64), "float16"),
    "block attention": (AttentionConfig, None, attention, (1, 1, 64, 64), "float32"),
    "wgmma attention": (AttentionConfig, None, attention, (1, 1, 64, 64), "float16"),
    "thread group": (ReduceConfig, None, graphc.softmax, (2, 1024), "float64"),
    "cluster group": (ReduceConfig, None, graphc.softmax, (2, 32768), "float32"),
    "merge sort": (MergeConfig, None, scatter, (4096, 8), "float32"),
    "tile sort": (TileConfig, None, graphc.sort, (2, 4096), "float32"),
    "radix sort": (RadixConfig, None, graphc.sort, (1, 1 << 20), "float32"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_count_that_is_too_small_does_not_compile(case, monkeypatch):
    config, engine, function, shape, dtype = CASES[case]
    name = "group_bytes" if config is ReduceConfig else "shared_bytes"
    count = getattr(config, name).fget
    monkeypatch.setattr(config, name, property(lambda self: count(self) // 2))
    with (
        forcing(engine) if engine else nullcontext(),
        pytest.raises(graphc.Error, match=r"static.assert(ion)? failed"),
    ):
        evaluate(function, normal(*shape, dtype=dtype), on="emulator")
