import itertools

import numpy as np
import pytest
from numpy import s_

import graphc
from tests.helpers import declare, evaluate, normal, to_numpy
from tests.ops.examples import added, assigned

X = np.round(normal(4, 5, 6) * 1000)  # whole numbers add up alike in any order
I, J = np.array([3, 0, 3]), np.array([[1], [-2]])  # noqa: E741
KEYS = [
    *(
        s_[1],
        s_[-1, 2, 3],
        s_[()],
        s_[...],
        s_[1:3],
        s_[::-1, 4:0:-2],
        s_[..., ::4],
        s_[3:1],
        s_[-99:99],
    ),
    *(s_[None, 2, ..., None], s_[:, None, 1:], s_[I], s_[:, J], s_[I, J], s_[I, :, J], s_[1, :, I]),
    *(
        s_[:, 2, I],
        s_[1:, I, ::2],
        s_[I, None, I],
        s_[[0, 2]],
        s_[[]],
        s_[:, I, ..., J],
        s_[np.int8(2)],
    ),
    *(s_[np.array([True, False, True, True])], s_[:, X[0] > 0], s_[np.array(2), 1:]),
]


@pytest.mark.parametrize("form", ["get", "set", "add"])
def test_keys_mean_what_they_do_in_numpy(form, device):
    news = [np.round(normal(*X[key].shape, seed=1) * 1000) for key in KEYS]

    def ours(x):
        pairs = zip(KEYS, news, strict=True)
        return [x[key] if form == "get" else getattr(x.at[key], form)(new) for key, new in pairs]

    reference = {"get": lambda x, key, _: x[key], "set": assigned, "add": added}[form]
    for key, new, actual in zip(KEYS, news, evaluate(ours, X, on=device), strict=True):
        np.testing.assert_array_equal(actual, reference(X, key, new), str(key), strict=True)


def test_indices_that_arrive_at_run_time(device):
    def ours(x, t, i):
        return (
            x[t],
            x[:, t, i],
            x.at[t].set(7),
            x.at[:, i].add(x[:, :1]),
            x.at[t, 1:3].set(x[0, :2]),
        )

    expected = [X[-2], X[:, -2, I], assigned(X, -2, 7), added(X, s_[:, I], X[:, :1])]
    expected.append(assigned(X, s_[-2, 1:3], X[0, :2]))
    np.testing.assert_equal(evaluate(ours, X, np.int32(-2), I, on=device), expected)


@pytest.mark.parametrize("size", [0, 1, 2, 5])
def test_every_slice_of_a_named_axis(size):
    bounds = (None, 0, 1, 3, -1, -4)
    keys = [slice(*key) for key in itertools.product(bounds, bounds, (None, 2, -1, -3))]
    x = graphc.Graph().input("x", ("n",))
    results = graphc.compile([x[key] for key in keys], on="cpu")(x=np.arange(size))
    for key, actual in zip(keys, to_numpy(results), strict=True):
        assert actual.tolist() == list(range(size))[key], key


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (4, "index 4 is outside axis 0, of size 4"),
        (s_[:, [0, -6]], "index -6 is out of range: the valid ones are -5 to 4"),
        (s_[0, 0, 0, 0], "4 indices are too many"),
        (s_[..., ...], "only one"),
        (s_[::0], "cannot be zero"),
        (1.5, "must be integers"),
        (np.ones(3, bool), "mask of shape"),
    ],
)
def test_bad_keys(key, message):
    (x,), _ = declare(X)
    with pytest.raises(graphc.Error, match=message):
        x[key]


def test_keys_that_would_make_the_shape_depend_on_data():
    (x, t), _ = declare(X, 1)
    with pytest.raises(graphc.Error, match=r"use graphc\.where"):
        x[x > 0]
    with pytest.raises(graphc.Error, match="arange"):
        x[t : t + 2]
