"""The differential fuzzer, with each program shared among ranks."""

import pytest

from tests.fuzz.campaign import run_batch
from tests.fuzz.ranks import among


@pytest.mark.slow
def test_random_graphs_agree_with_the_oracle(device):
    for findings in among(3, lambda: [run_batch(device, seed, 7) for seed in range(3)]):
        assert not findings.failures, "\n\n".join(map(str, findings.failures))
        assert findings.counts["graphs"] == 7
