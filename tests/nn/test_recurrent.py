import numpy as np
import pytest
from scipy.special import expit

import graphc
from graphc import nn, trees
from tests.helpers import assert_close, normal, to_numpy

X, LENGTHS = normal(5, 6, 7), np.array([6, 1, 4, 6, 3])
each_layer = pytest.mark.parametrize("kind", ["rnn", "gru", "lstm"])


def numpy_cell(kind, a, b, h, c):
    if kind == "rnn":
        return np.tanh(a + b), c
    if kind == "gru":
        (ar, az, an), (br, bz, bn) = np.split(a, 3), np.split(b, 3)
        z = expit(az + bz)
        return (1 - z) * np.tanh(an + expit(ar + br) * bn) + z * h, c
    i, f, g, o = np.split(a + b, 4)
    c = expit(f) * c + expit(i) * np.tanh(g)
    return expit(o) * np.tanh(c), c


def padded_with_nan():
    return np.where(np.arange(6)[:, None] < LENGTHS[:, None, None], X, np.nan)


@each_layer
@pytest.mark.slow
def test_each_sequence_comes_out_as_if_it_were_alone(kind, device):
    g = graphc.Graph()
    x = g.input("x", ("batch", "time", 7))
    outputs, state = getattr(nn, kind)(
        x,
        lengths=g.input("lengths", ("batch",), "int32"),
        hidden_size=8,
        bidirectional=True,
        name="it",
    )
    slopes = graphc.grad(outputs.sum(), [g["it.weight_ih_l0"], g["it.weight_hh_l0_reverse"]])
    program = graphc.compile([outputs, next(trees.leaves(state)), slopes], on=device)
    outputs, last, slopes = to_numpy(program(x=padded_with_nan(), lengths=LENGTHS))

    expected, expected_last = np.zeros((5, 6, 2, 8)), np.zeros((2, 5, 8))
    for side, suffix in enumerate(["l0", "l0_reverse"]):
        wi, wh, bi, bh = (
            g.params[f"it.{a}_{b}_{suffix}"].numpy()
            for a in ("weight", "bias")
            for b in ("ih", "hh")
        )
        for row, length in enumerate(LENGTHS):
            h = c = np.zeros(8)
            for t in range(length)[:: -1 if side else 1]:
                h, c = numpy_cell(kind, X[row, t] @ wi + bi, h @ wh + bh, h, c)
                expected[row, t, side] = expected_last[side, row] = h
    assert_close(outputs, expected.reshape(5, 6, 16))
    assert_close(last, expected_last)
    assert all(np.isfinite(each).all() and each.any() for each in slopes)


@each_layer
@pytest.mark.parametrize(
    "options", [{"bias": False}, {"num_layers": 2, "bidirectional": True}], ids=str
)
@pytest.mark.slow
def test_forward_and_backward_match_pytorch(kind, options, device):
    torch = pytest.importorskip("torch")
    layer = getattr(torch.nn, kind.upper())(7, 8, batch_first=True, **options).double()
    firsts = [
        normal(4 if "num_layers" in options else 1, 5, 8, seed=n)
        for n in range(1 + (kind == "lstm"))
    ]

    tensors = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (X, *firsts)]
    packed = torch.nn.utils.rnn.pack_padded_sequence(tensors[0], LENGTHS.tolist(), True, False)
    outputs, state = layer(packed, tuple(tensors[1:]) if kind == "lstm" else tensors[1])
    theirs = [torch.nn.utils.rnn.pad_packed_sequence(outputs, True)[0], *trees.leaves(state)]
    sum(each.sin().sum() for each in theirs).backward()
    theirs += [each.grad for each in tensors] + [each.grad.t() for each in layer.parameters()]

    g = graphc.Graph()
    inputs = [g.param(f"input{n}", each) for n, each in enumerate((X, *firsts))]
    x, initial = inputs[0], dict(zip(["h0", "c0"], inputs[1:], strict=False))
    ours = list(
        trees.leaves(getattr(nn, kind)(x, 8, lengths=LENGTHS, **initial, name="it", **options))
    )
    for name, param in layer.named_parameters():
        g.params[f"it.{name}"] = param.detach().numpy().T
        inputs.append(g[f"it.{name}"])
    ours += graphc.grad(sum(graphc.sin(each).sum() for each in ours), inputs)
    for actual, expected in zip(graphc.compile(ours, on=device)(), theirs, strict=True):
        assert_close(actual, expected.detach().numpy(), 1e-5)


def test_a_reservoir_has_its_radius_and_follows_its_formula(device):
    g = graphc.Graph(seed=1)
    options = {"spectral_radius": 0.8, "leak": 0.3, "input_scaling": 0.5, "bias_scaling": 0.2}
    states, _ = nn.reservoir(g.input("x", X.shape), units=30, name="it", **options)
    w, w_in, b = (g.params[f"it.{key}"].numpy() for key in ("weight", "input_weight", "bias"))
    largest = max(np.linalg.eigvals(w), key=abs)
    assert abs(largest.imag) > 0.1
    assert abs(largest) == pytest.approx(0.8, rel=1e-5)
    assert [np.abs(w_in).max(), np.abs(b).max()] == pytest.approx([0.5, 0.2], rel=0.1)

    hs = [np.zeros((5, 30))]
    for u in X.swapaxes(0, 1):
        hs.append(0.7 * hs[-1] + 0.3 * np.tanh(hs[-1] @ w + u @ w_in + b))
    assert_close(graphc.compile(states, on=device)(x=X), np.stack(hs[1:], 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.lstm(x[0], hidden_size=3), r"must be \(batch, time, features\)"),
        (lambda x: nn.gru(x, hidden_size=0), "hidden_size must be at least 1"),
        (lambda x: nn.gru(x, 3, lengths=LENGTHS / 2), "a whole number for each sequence"),
        (lambda x: nn.rnn(x, hidden_size=3, nonlinearity="tan"), "did you mean 'tanh'"),
        (lambda x: nn.reservoir(x, units=3, leak=0), "leak must be above 0"),
        (lambda x: nn.reservoir(x, units=3, spectral_radius=-1), "spectral_radius must be"),
        (
            lambda x: graphc.compile(nn.rnn(x, 3, lengths=LENGTHS + 1)[0])(x=X).numpy(),
            "are 0 to 6",
        ),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(graphc.Error, match=rf"test_recurrent.py:\d+: .*{message}"):
        call(graphc.Graph().input("x", X.shape))
