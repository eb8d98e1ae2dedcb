import numpy as np
import pytest
from numpy import s_

import graphc
from tests.helpers import normal

DATA = normal(3, 4, 5)


@pytest.mark.parametrize(
    "key", [1, s_[-1, 2, 3], s_[1:], s_[2, 9:], s_[:, 1], s_[..., ::-2], s_[[2, 0]], ()], ids=str
)
def test_indexing(key, device):
    np.testing.assert_array_equal(
        graphc.array(DATA, on=device)[key].numpy(), DATA[key], strict=True
    )


def test_conversions(device):
    x = graphc.array(DATA, on=device)
    assert x.sync().ready()
    assert (len(x), x.shape, x.dtype) == (3, DATA.shape, "float32")
    assert f"{x[0, 0, 0]:.3f}" == f"{DATA[0, 0, 0]:.3f}"
    x.numpy()[:] = 0
    np.testing.assert_array_equal(x.to("cpu").to(device), DATA)
    assert graphc.array([1.5], on=device).dtype == "float32"
    with pytest.raises(graphc.Error, match="not one number"):
        float(x)
    for key in (3, s_[:, 4]):
        with pytest.raises(graphc.Error, match="index"):
            x[key]


def test_a_transfer_of_many_chunks(device):
    data = np.arange(5_000_001)
    np.testing.assert_array_equal(graphc.array(data, on=device), data)
