"""A seeded minute of the fuzzer. `python -m tests.fuzz` runs it for longer."""

import random

import pytest

from graphc.ir.dims import Dim
from tests.fuzz.campaign import BATCH, run_batch
from tests.fuzz.trials import Trial
from tests.fuzz.writer import Misfit, Writer
from tests.helpers import ROOT, run_python


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 1)) for n in range(10)]
)
def test_random_graphs_agree_with_the_oracle(seed, cuda_device):
    findings = run_batch(cuda_device, seed)
    assert not findings.failures, "\n\n".join(map(str, findings.failures))
    assert findings.counts["graphs"] == BATCH
    assert findings.counts["exact"] > 0


def test_the_command_reports_what_it_ran():
    done = run_python("-m", "tests.fuzz", "--on=cpu", "--count=5", "--batch=3", cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("5 graphs, 0 failures")


def test_a_size_that_prints_as_a_digest_is_kept_out_of_scripts():
    writer = Writer(rng := random.Random(0), Trial.drawn(rng, False))
    x = writer.leaf((Dim.named("batch"),), "float32")
    while "..." not in str(x.shape):
        x = writer.let(f"{x}[1::2]")
    with pytest.raises(Misfit):
        writer.leaf(x.shape, "float32")
