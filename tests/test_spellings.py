"""A name from NumPy or PyTorch fails as any unknown name does, and the error gives ours."""

import copy
import pickle

import pytest

import graphc
from graphc import nn

X = graphc.Graph().input("x", (2, 3))


@pytest.mark.parametrize(
    ("owner", "theirs", "ours"),
    [
        (graphc, "cumsum", "cumulative_sum"),
        (graphc, "concatenate", "concat"),
        (graphc, "arcsin", "asin"),
        (graphc, "power", "pow"),
        (graphc, "true_divide", "divide"),
        (graphc, "zeros", "g.zeros"),
        (graphc, "randn", "graphc.random.normal"),
        (graphc, "sofmax", "softmax"),
        (nn, "Linear", "dense"),
        (nn, "LayerNorm", "layer_norm"),
        (nn, "CrossEntropyLoss", "cross_entropy"),
        (nn, "scaled_dot_product_attention", "attention"),
        (nn, "pad", "graphc.pad"),
        (X, "view", "reshape"),
        (X, "unsqueeze", "graphc.expand_dims"),
        (X, "permute", "graphc.permute_dims"),
        (X, "argmax", "graphc.argmax"),
        (X, "numpy", "value.eval(...)"),
    ],
)
def test_a_name(owner, theirs, ours):
    assert not hasattr(owner, theirs)
    with pytest.raises(AttributeError) as raised:
        getattr(owner, theirs)
    assert str(raised.value).endswith(f"has no attribute {theirs!r}; did you mean {ours}?")


@pytest.mark.parametrize("owner", [graphc, nn, X], ids=["graphc", "nn", "Value"])
@pytest.mark.parametrize("name", ["zebra", "_repr_html_", "__wrapped__", "__abs"])
def test_a_name_like_none_of_ours_gets_no_suggestion(owner, name):
    with pytest.raises(AttributeError, match=f"has no attribute '{name}'$"):
        getattr(owner, name)


def test_what_probes_for_attributes_still_works():
    assert copy.deepcopy(X).shape == pickle.loads(pickle.dumps(X)).shape == X.shape
    with pytest.raises(ImportError):
        from graphc import cumsum  # noqa: F401


@pytest.mark.parametrize(
    ("call", "ending"),
    [
        (lambda: X.sum(dim=1, keepdim=True), "write axis= for dim= and keepdims= for keepdim="),
        (lambda: nn.softmax(X, dim=1), "write axis= for dim="),
        (lambda: graphc.permute_dims(X, dims=(1, 0)), "write axes= for dims="),
        (lambda: graphc.flip(X, dims=0), "write axis= for dims="),
        (lambda: graphc.var(X, ddof=1), "write correction= for ddof="),
        (lambda: graphc.exp(X, dim=1), "unexpected keyword argument 'dim'"),
    ],
)
def test_a_keyword(call, ending):
    with pytest.raises(TypeError, match=f"{ending}$"):
        call()
