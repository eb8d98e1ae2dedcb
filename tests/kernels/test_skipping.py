"""Kernels of padded plans skip dead tiles, and the garbage that they leave reaches no result."""

import numpy as np
import pytest

import graphc
from examples.gpt2 import GPT2
from graphc import nn, optim
from graphc.card import H100
from graphc.kernels.gemm import tiles
from graphc.kernels.gemm.ops import Engine
from graphc.ops.convolution import convolve
from tests.helpers import TOLERANCES, assert_close, integers, normal
from tests.kernels.forcing import forcing


def against_the_reference(function, types, bounds, cases, on, tolerance=None):
    """Compare one padded plan with exact plans on `cpu`, and return the skipping axes."""
    g = graphc.Graph()
    outputs = function(*(g.input(f"x{n}", *type_) for n, type_ in enumerate(types)))
    padded = graphc.compile(outputs, on=on, dynamic=bounds)
    for case in cases:
        sizes = dict(zip(bounds, case, strict=True))
        inputs = {
            f"x{n}": normal(*(sizes.get(x, x) for x in shape), dtype=dtype, seed=n)
            for n, (shape, dtype) in enumerate(types)
        }
        exact = graphc.compile(outputs, on="cpu")(inputs)
        for number, pair in enumerate(zip(padded(inputs), exact, strict=True)):
            assert_close(*(x.numpy() for x in pair), tolerance, f"result {number} at {sizes}")
    return {axis for fusion in fusions_of(padded.plan(**bounds)) for axis in fusion.live}


def fusions_of(plan):
    return [fusion for launch in plan.launches for fusion in plan.origins.fusions_of(launch)]


def layer_and_gradients(x, w):
    y = graphc.tanh(x @ w)
    return [y, *graphc.grad(graphc.sum(y * y), [x, w])]


def layer_types(dtype):
    return [(("batch", "time", 24), dtype), ((24, 72), dtype)]


BOUNDS, CASES = {"batch": 3, "time": 256}, [(3, 256), (3, 1), (2, 129), (1, 65), (3, 0), (0, 9)]


@pytest.mark.parametrize("k_per_split", [None, 256], ids=["whole", "split-K"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "engine", [x for x in Engine if x not in (Engine.TALL, Engine.SKINNY)], ids=str
)
@pytest.mark.slow
def test_products_by_every_engine(engine, dtype, k_per_split, cuda_device):
    with forcing(engine, k_per_split=k_per_split):
        axes = against_the_reference(
            layer_and_gradients, layer_types(dtype), BOUNDS, CASES, cuda_device
        )
    assert "row" in axes
    assert ("k" in axes) != engine.takes_views


def wgmma_schedules():
    problem = tiles.GemmProblem(1, 1, 1, 1, np.dtype("float16"), Engine.WGMMA, 1)
    return list({(x.cluster, x.is_pingpong): x for x in tiles.candidates(problem, H100)}.values())


@pytest.mark.parametrize("tile", wgmma_schedules(), ids=str)
def test_clusters_and_ping_pong_with_an_odd_number_of_live_tiles(tile, cuda_device):
    with forcing(Engine.WGMMA, tile):
        against_the_reference(
            layer_and_gradients, layer_types("float16"), BOUNDS, CASES, cuda_device
        )


@pytest.mark.parametrize("bound", [100, 192], ids=["no whole tiles", "whole steps"])
def test_bounds_that_tiles_do_not_divide(bound, cuda_device):
    with forcing(Engine.WGMMA):
        bounds, cases = {"batch": 4, "time": bound}, [(4, bound), (3, 70), (1, 3)]
        against_the_reference(
            layer_and_gradients, layer_types("bfloat16"), bounds, cases, cuda_device
        )


@pytest.mark.parametrize("channels", [8, 64], ids=["gathered", "by TMA"])
@pytest.mark.parametrize("engine", [Engine.MMA, Engine.WGMMA], ids=str)
def test_convolutions_of_a_dynamic_batch(engine, channels, cuda_device):
    def apply(x, w):
        y = graphc.tanh(convolve(x.transpose(0, 3, 1, 2), w / 8, (1, 1), [(1, 1)] * 2, (1, 1), 1))
        return [y, *graphc.grad(graphc.sum(y * y), [x, w])]

    types = [(("batch", 7, 6, channels), "float16"), ((16, channels, 3, 3), "float16")]
    with forcing(engine, k_per_split=256):
        axes = against_the_reference(apply, types, {"batch": 12}, [[12], [5], [0]], cuda_device)
    assert {"row", "k"} <= axes


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
def test_attention(dtype, is_causal, cuda_device):
    # The cotangent is independent of the values: one along them cancels in the softmax's VJP.
    def apply(cotangent, *qkv):
        y = nn.attention(*(graphc.tanh(x) for x in qkv), is_causal=is_causal)
        return [y, *graphc.grad(graphc.sum(y * cotangent), list(qkv))]

    keys = "time" if is_causal else "keys"
    shapes = [(2, "time")] * 2 + [(1, keys)] * 2
    types = [(("batch", heads, time, 64), dtype) for heads, time in shapes]
    bounds = {"batch": 2, "time": 384, keys: 384}
    cases = [(2, 130, 20), (1, 384, 300), (2, 7, 129), (2, 0, 5)]
    cases, tolerance = [case[: len(bounds)] for case in cases], 2 * TOLERANCES[dtype]
    axes = against_the_reference(apply, types, bounds, cases, cuda_device, tolerance)
    assert {"batch", "owned", "streamed"} <= axes


def test_maps_and_reductions(cuda_device):
    def apply(x):
        rows = graphc.softmax(x)
        return [
            rows,
            graphc.exp(x).mT,
            (x * x).sum((0, 1)),
            abs(x).sum(1),
            rows.max(-1),
            abs(x).sum(),
        ]

    types, bounds = [(("batch", "time", 72), "float32")], {"batch": 4, "time": 1024}
    cases = [(4, 1024), (3, 700), (1, 1), (4, 257), (0, 5)]
    assert against_the_reference(apply, types, bounds, cases, cuda_device) == {
        "element",
        "row",
        "term",
    }


def test_a_transformer_skips_in_every_kernel_that_grows_with_time():
    model = GPT2(vocab_size=512, n_layer=1)
    _, loss = model.logits_and_loss(graphc.Graph(), (8, "time"))
    options = {"on": "emulator", "precision": "bfloat16", "dynamic": {"time": 1024}}
    plan = graphc.compile(loss, updates=optim.SGD(0.1).minimize(loss), **options).plan(time=5)
    least = 8 * 1024 * model.n_embd
    large = (x for x in fusions_of(plan) if any(x.dag[n].type.count >= least for n in x.writes))
    assert {fusion.leader.name for fusion in large if not fusion.live} <= {"segment_sum"}


def test_a_call_has_the_same_bits_whatever_earlier_ones_left(cuda_device):
    model = GPT2(vocab_size=64, n_positions=256, n_embd=64, n_layer=1, n_head=1)
    _, loss = model.logits_and_loss(g := graphc.Graph(), (2, "time"))
    outputs = [loss, *graphc.grad(loss, [g[name] for name in g.params])]
    padded = graphc.compile(outputs, on=cuda_device, precision="bfloat16", dynamic={"time": 256})

    def results(program, time):
        tokens, targets = integers(0, 64, 2, 2, time)
        return [x.numpy() for x in program(tokens=tokens, targets=targets)]

    first, _, again = (results(padded, time) for time in (70, 256, 70))
    exact = results(graphc.compile(outputs, on="cpu", precision="bfloat16"), 70)
    for a, b, expected in zip(first, again, exact, strict=True):
        assert a.tobytes() == b.tobytes()
        assert_close(a, expected, 2 * TOLERANCES["bfloat16"])
