"""Two processes learn what one does, over real MPI and real NCCL, however they are started."""

import functools
import pickle

import numpy as np
import pytest

import graphc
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
        np.testing.assert_equal(rank, reference(f"{on},{on}"))


@pytest.mark.gpu
def test_ranks_share_a_gpu_only_when_told_to():
    def compile_():
        graphc.compile(graphc.Graph().input("x", ("batch",)) * 2, parallel="data")

    with pytest.raises(graphc.Error, match=r"more ranks than GPUs.*on='cuda:0'"):
        graphc.spawn(compile_, len(graphc.contexts("cuda:all")) + 1)
