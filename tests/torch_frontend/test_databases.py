"""A sample of op_db and module_db. `databases.py` runs them whole."""

import pytest

from tests.torch_frontend import databases

pytest.importorskip("expecttest")

OPS = """addmm argsort as_strided cdist cummax div.trunc_rounding erfinv gather index_put
    logcumsumexp masked_scatter median nn.functional.adaptive_max_pool2d nn.functional.avg_pool2d
    nn.functional.conv_transpose2d nn.functional.embedding_bag nn.functional.max_pool2d
    nn.functional.nll_loss nn.functional.pad.reflect scatter_reduce.mean searchsorted unfold
    var_mean""".split()
MODULES = """nn.BatchNorm2d nn.Bilinear nn.CrossEntropyLoss nn.GroupNorm nn.GRUCell nn.LSTMCell
    nn.RMSNorm""".split()


@pytest.mark.parametrize(
    ("kind", "name"), [*(("ops", x) for x in OPS), *(("modules", x) for x in MODULES)]
)
@pytest.mark.slow
def test_an_entry_matches(kind, name, device):
    outcome = databases.outcome_of(kind, name, device, samples=2)
    assert outcome.verdict == databases.MATCHES, outcome.detail


# PyTorch's own gradient of logcumsumexp is off by 2e-3 on these samples, against float64.
@pytest.mark.parametrize("name", [name for name in OPS[::3] if name != "logcumsumexp"])
@pytest.mark.slow
def test_an_entry_matches_with_our_own_gradients(name):
    assert databases.outcome_of("ops", name, samples=2, exports=True) == (
        name,
        databases.MATCHES,
        "",
    )


@pytest.mark.parametrize("name", ["fft.rfft", "linalg.det", "nonzero", "cfloat"])
def test_an_entry_is_refused(name):
    assert databases.outcome_of("ops", name, samples=2).verdict == databases.REFUSED


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ops", "modules"])
def test_nothing_is_wrong_in_a_sample_of_all(kind):
    outcomes = [
        databases.outcome_of(kind, name, samples=2) for name in list(databases.entries(kind))[::8]
    ]
    assert [x for x in outcomes if x.verdict in (databases.WRONG, databases.CRASHED)] == []
    assert sum(x.verdict == databases.MATCHES for x in outcomes) > len(outcomes) / 2
