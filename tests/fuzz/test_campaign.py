"""A seeded minute of the fuzzer. `python -m tests.fuzz` runs it for longer."""

import pytest

from tests.fuzz.campaign import BATCH, run_batch
from tests.helpers import ROOT, run_python


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_agree_with_the_oracle(seed, cuda_device):
    findings = run_batch(cuda_device, seed)
    assert not findings.failures, "\n\n".join(map(str, findings.failures))
    assert findings.counts["graphs"] == BATCH
    assert findings.counts["exact"] > 0


def test_the_command_reports_what_it_ran():
    done = run_python("-m", "tests.fuzz", "--on=cpu", "--count=5", "--batch=3", cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("5 graphs, 0 failures")
