"""Two processes learn what one does, over real MPI and real NCCL, however they are started."""

import functools
import pickle
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.runtime.ranks import nccl
from graphc.runtime.targets import targets_of
from tests.helpers import normal
from tests.processes import words
from tests.processes.helpers import run_job

reference = functools.cache(words.runs)
ON_GPU = {"marks": pytest.mark.gpu}


@pytest.mark.parametrize(
    ("way", "on"),
    [
        ("spawn", "cpu"),
        ("launch", "cpu"),
        ("mpiexec", "cpu"),
        pytest.param("spawn", "cuda:0", **ON_GPU),
        pytest.param("launch", "cuda:0", **ON_GPU),
    ],
)
@pytest.mark.slow
def test_two_processes_learn_what_one_does(way, on, tmp_path):
    if way == "spawn":
        ranks = graphc.spawn(lambda: words.runs(on), 2)
    else:
        done = run_job(way, words.__file__, on, tmp_path)
        assert done.returncode == 0, done.stderr
        ranks = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2)]

    for (dtype, name), (expected_losses, expected_params) in reference(on).items():
        losses, params = ranks[0][dtype, name]
        assert losses.dtype == dtype and losses[0] == pytest.approx(20.7, abs=0.15)
        assert losses[-1] < losses[0] - (0.001 if name == "gentle" else 1)
        np.testing.assert_allclose(losses, expected_losses, rtol=0, atol=1e-5)
        for param, expected in expected_params.items():
            np.testing.assert_allclose(params[param], expected, rtol=0, atol=1e-5)
    for rank in ranks:  # and to the bit, what two contexts of one process do
        with leaving_room_for_nccl(f"{on},{on}") as both:
            np.testing.assert_equal(rank, reference(both))


@contextmanager
def leaving_room_for_nccl(spec):
    """In the block, contexts on a GPU plan for the multiprocessors that ranks would."""
    with ExitStack() as stack:
        for context in graphc.contexts(spec) if "cuda" in spec else ():
            (target,) = targets_of([context], nccl.reserved_multiprocessors(context.card))
            stack.enter_context(mock.patch.object(context, "card", target.card))
        yield spec


def train_a_deep_net(on):
    """Its gradients fill two buckets, so the first travels beside a recurrent layer's loop."""
    g = graphc.Graph()
    hidden = graphc.mean(nn.lstm(g.input("x", ("batch", 6, 16)), 32)[0], axis=1)
    for _ in range(4):
        hidden = graphc.tanh(nn.dense(hidden, 1024))
    loss = graphc.mean(hidden**2)
    step = graphc.compile(loss, updates=optim.SGD(0.1).minimize(loss), on=on, parallel="data")
    x = np.array_split(normal(4, 9, 6, 16), graphc.world_size(), axis=1)[graphc.rank()]
    return step.loop(x=x).numpy(), {name: param.numpy() for name, param in g.params.items()}


@pytest.mark.parametrize(
    "on", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda:0", **ON_GPU)]
)
def test_exchanges_that_overlap_the_work_change_no_bit(on):
    ranks = graphc.spawn(lambda: train_a_deep_net(on), 2)
    with leaving_room_for_nccl(f"{on},{on}") as both:
        np.testing.assert_equal(ranks, [train_a_deep_net(both)] * 2)


@pytest.mark.gpu
def test_ranks_share_a_gpu_only_when_told_to():
    def compile_():
        graphc.compile(graphc.Graph().input("x", ("batch",)) * 2, parallel="data")

    with pytest.raises(graphc.Error, match=r"more ranks than GPUs.*on='cuda:0'"):
        graphc.spawn(compile_, len(graphc.contexts("cuda:all")) + 1)
