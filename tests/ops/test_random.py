import numpy as np
import pytest
from scipy import stats

import graphc
from graphc import nn, random
from graphc.ir import dtypes
from graphc.ops.random import philox
from tests.helpers import to_numpy


def draws(build, on="cpu", seed=0, calls=1):
    program = graphc.compile(build(graphc.Graph(seed)), on=on)
    return [to_numpy(program()) for _ in range(calls)]


def test_philox_gives_the_published_answers():
    """From the known-answer file of Random123, the generator's reference implementation."""
    zero, ones = np.uint64(0), np.uint64(2**64 - 1)
    assert philox(zero, np.array([zero]), zero).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ]
    assert philox(ones, np.array([ones]), ones).tolist() == [
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    ]


def test_bits_depend_on_neither_device_nor_fusion(cuda_device):
    def plain(g):
        return [
            random.uniform(g, (37, 12), dtype=dtype, name=str(dtype)) for dtype in dtypes.FLOATS
        ]

    for fused, expected in zip(
        draws(lambda g: [x.T[::-1] for x in plain(g)], cuda_device, calls=2),
        draws(plain, calls=2),
        strict=True,
    ):
        assert [x[::-1].T.tobytes() for x in fused] == [x.tobytes() for x in expected]
    assert [x.tobytes() for x in draws(plain, cuda_device)[0]] == [
        x.tobytes() for x in draws(plain)[0]
    ]


def test_distributions(device):
    def build(g):
        p = g.full((20_000,), 0.3)
        return (
            random.uniform(g, 20_000, -1, 3),
            random.normal(g, 20_000, 2, 0.5),
            random.bernoulli(p),
        )

    ((uniform, normal, bernoulli),) = draws(build, device)
    assert stats.kstest(uniform, stats.uniform(-1, 4).cdf).pvalue > 1e-3
    assert stats.kstest(normal, stats.norm(2, 0.5).cdf).pvalue > 1e-3
    assert set(bernoulli.tolist()) == {0, 1}
    assert stats.binomtest(int(bernoulli.sum()), 20_000, 0.3).pvalue > 1e-3


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=str)
def test_a_narrow_uniform_never_rounds_up_to_one(dtype):
    (x,) = draws(lambda g: random.uniform(g, 100_000, dtype=dtype))
    assert 0.99 < float(x.max()) < 1


def test_numbers_change_with_the_call_and_the_seed_and_nothing_else():
    def alone(g):
        return random.uniform(g, 8).named("noise")

    def with_others(g):
        return random.uniform(g, 8) * 0 + random.uniform(g, 8, name="noise")

    first, second = draws(alone, calls=2)
    assert not np.intersect1d(first, second).size
    assert not np.intersect1d(first, draws(alone, seed=1)[0]).size
    np.testing.assert_equal(draws(with_others, calls=2), [first, second])


def test_a_nodes_draws_are_counted_across_programs():
    x = random.uniform(graphc.Graph(), 4, name="x")
    results = [graphc.compile(x * scale, on="cpu")().numpy() / scale for scale in (1, 2)]
    np.testing.assert_equal(results, draws(lambda g: random.uniform(g, 4, name="x"), calls=2))


def test_dropout(device):
    x = graphc.Graph().input("x", (100, 100))
    y = nn.dropout(x, 0.25)
    (gradient,) = graphc.grad(graphc.sum(y), [x])
    ones = np.ones((100, 100))
    np.testing.assert_array_equal(graphc.compile(y, on=device)(x=ones), ones)
    dropped, slopes = to_numpy(graphc.compile([y, gradient], on=device, training=True)(x=ones))
    np.testing.assert_array_equal(dropped, slopes)
    np.testing.assert_array_equal(np.unique(dropped), np.float32([0, 1 / 0.75]))
    assert stats.binomtest(int((dropped == 0).sum()), 10_000, 0.25).pvalue > 1e-3
    # The call that was not training drew nothing.
    fresh = nn.dropout(graphc.Graph().input("x", (100, 100)), 0.25)
    np.testing.assert_array_equal(graphc.compile(fresh, on="cpu", training=True)(x=ones), dropped)


def test_dropouts_that_share_a_name_do_not_share_a_mask():
    x = graphc.Graph().input("x", (64,))
    both = [nn.dropout(x, name="same") for _ in range(2)]
    first, second = to_numpy(graphc.compile(both, on="cpu", training=True)(x=np.ones(64)))
    assert (first != second).any()


@pytest.mark.parametrize(
    ("low", "high"), [(-3, 4), (5, 6), (0, 2**24 + 1), (-(2**62), 2**63 - 5), (-(2**63), 2**63)]
)
def test_randint_scales_96_random_bits_exactly(low, high, device):
    draws = (
        graphc.random.randint(graphc.Graph(), 200, low, high),
        graphc.random.uniform(graphc.Graph(), (200, 4)),
    )
    numbers, units = (graphc.compile(x, on=device)().numpy().tolist() for x in draws)
    fractions = (sum(int(u * 2**24) << 24 * n for n, u in enumerate(row)) for row in units)
    assert numbers == [low + (fraction * (high - low) >> 96) for fraction in fractions]


def test_randint_between_values_and_named_sizes():
    g = graphc.Graph()
    low = g.input("low", ("n",), "int32")
    drawn = graphc.random.randint(g, (200, "n"), low, "n", dtype="int8")
    numbers = graphc.compile(drawn, on="cpu")(low=[-1, 2, 9]).numpy()
    assert numbers.dtype == "int8"
    assert [set(column) for column in numbers.T] == [{-1, 0, 1, 2}, {2}, {9}]


@pytest.mark.parametrize(("dtype", "shift"), [("float32", 1e7), ("bfloat16", 0)])
def test_categorical_follows_the_softmax(dtype, shift, device):
    logits = np.array([-np.inf, 0, 2, 1, -np.inf])
    rows = graphc.broadcast_to(graphc.Graph().constant(logits + shift, dtype), (4000, 5))
    classes = graphc.compile(graphc.random.categorical(rows), on=device)().numpy()
    assert set(classes) == {1, 2, 3}
    expected = 4000 * np.exp(logits[1:4]) / np.exp(logits).sum()
    assert stats.chisquare(np.bincount(classes)[1:], expected).pvalue > 1e-3


def test_each_example_of_a_vmap_draws_its_own_integers():
    def draw(logits):
        return graphc.random.categorical(logits), graphc.random.randint(logits.graph, (), 0, 3)

    drawn = graphc.compile(graphc.vmap(draw)(graphc.Graph().zeros((60, 3))), on="cpu")()
    assert [set(x.numpy()) for x in drawn] == [{0, 1, 2}] * 2
