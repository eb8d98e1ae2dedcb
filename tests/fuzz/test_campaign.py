"""A seeded minute of the fuzzer. `python -m tests.fuzz` runs it for longer."""

import pytest

from tests.fuzz.campaign import BATCH, run_batch


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_agree_with_the_oracle(seed, cuda_device):
    findings = run_batch(cuda_device, seed)
    assert not findings.failures, "\n\n".join(map(str, findings.failures))
    assert findings.counts["graphs"] == BATCH
    assert findings.counts["exact"] > 0
