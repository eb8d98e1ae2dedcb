import operator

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
    for key in (3, s_[:, 4], s_[1.5:], "row"):
        with pytest.raises(graphc.Error, match=r"ind(ex|ices)"):
            x[key]


def test_a_transfer_of_many_chunks(device):
    data = np.arange(5_000_001)
    np.testing.assert_array_equal(graphc.array(data, on=device), data)


COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.mark.parametrize("compare", COMPARISONS)
def test_comparisons_are_numpys(compare, device):
    rows = np.array([[1, 3], [3, np.nan]], "float32")
    for data in (np.int32(3), np.float32(0.1), rows, rows[:0]):
        for other in (3, 0.1, np.int64(4), [3, 1], rows[1], graphc.array(rows[0], on=device)):
            x = graphc.array(data, on=device)
            plain = other.numpy() if isinstance(other, graphc.Array) else other
            np.testing.assert_array_equal(compare(x, other), compare(data, plain), strict=True)
            np.testing.assert_array_equal(compare(other, x), compare(plain, data), strict=True)


def test_a_result_serves_as_a_token(device):
    token = graphc.compile(graphc.argmax(graphc.Graph().input("x", (4,))), on=device)(x=range(4))
    assert token == 3 and token in [2, 3] and token not in (None, "3", 4)
    assert ("abcd"[token], len(range(token)), max(token, 2)) == ("d", 3, 3)
    assert (3 in graphc.array([[1, 3]], on=device), 2 in token) == (True, False)
    assert graphc.array(DATA, on=device)[1, token:].shape == (1, 5)
    for wrong in (graphc.array([3], on=device), graphc.array(3.0, on=device)):
        with pytest.raises(TypeError, match="integer scalar"):
            range(wrong)


def test_equal_arrays_are_different_keys(several):
    a, b = (graphc.array(DATA, on=several(2), axis=1) for _ in range(2))
    assert (a == b).all()
    assert list({a: 1, b: 2, a[0, 0, 0]: 3}.values()) == [1, 2, 3] and {a: 1}[a] == 1
    with pytest.raises(graphc.Error, match=r"cannot compare Array\(float32\[3, 4, 5\]"):
        _ = a == [1, 2]


def test_comparing_with_a_value_makes_a_node():
    x = graphc.Graph().input("x", (2,))
    is_less = graphc.compile(graphc.array([1.0, 3.0], on="cpu") < x, on="cpu")(x=[2, 2])
    assert is_less.numpy().tolist() == [True, False]
