import numpy as np
import pytest
from scipy.special import expit

import graphc
from graphc.estimators import RBM, DeepBeliefNet, EchoStateNetwork, Ridge
from tests.helpers import assert_close, integers, normal


def ridge_of(on, **options):
    g = graphc.Graph()
    return Ridge(g.input("x", ("batch", 6)), g.input("y", ("batch", 2)), on=on, **options)


def least_squares(x, y, ridge):
    """The weights, and in the last row the bias."""
    count = x.shape[1]
    rows = np.block([[x, np.ones((len(x), 1))], [np.sqrt(ridge) * np.eye(count, count + 1)]])
    return np.linalg.lstsq(rows, np.vstack([y, np.zeros((count, y.shape[1]))]))[0]


def test_ridge_accumulates_batches_in_float64(device):
    x, y, readout = normal(50, 6) + 100, normal(50, 2), ridge_of(device, ridge=0.5)
    for rows in np.split(np.arange(50), [20, 40]):
        readout.accumulate(x=x[rows], y=y[rows])
    readout.solve()
    expected = least_squares(x.astype("float64"), y, 0.5)
    predicted = graphc.compile(readout.prediction, on=device)(x=x)
    assert_close(predicted, x @ expected[:-1] + expected[-1], 1e-9)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (normal(50, 3).repeat(2, 1), "singular: 50 examples do not determine 6 weights"),
        (np.zeros((50, 6)), "singular"),
        (normal(3, 6), "singular: 3 examples"),
        (np.zeros((0, 6)), "no examples"),
        (np.full((9, 6), np.nan), "not finite"),
    ],
)
def test_a_system_that_cannot_be_solved_says_why(x, message):
    readout = ridge_of("cpu", ridge=0)
    readout.accumulate(x=x, y=normal(len(x), 2))
    with pytest.raises(graphc.Error, match=message):
        readout.solve()


def test_an_echo_state_network_fits_only_the_steps_that_count(device):
    x, y, lengths = normal(7, 9, 3), normal(7, 9, 2), integers(3, 10, 7)
    network = EchoStateNetwork(3, 10, 2, ridge=0.1, washout=2, leak=0.5, on=device)
    for targets in (-y, y):  # the second fit forgets the first
        network.fit(x, targets, lengths, batch=4)
    counts = (np.arange(9) >= 2) & (np.arange(9) < lengths[:, None])
    states = network.states(x, lengths, batch=4).astype("float64")
    solution = least_squares(states[counts], y[counts], 0.1)
    expected = states @ solution[:-1] + solution[-1]
    means = [steps[counted].mean(0) for steps, counted in zip(expected, counts, strict=True)]
    assert_close(network.predict(x, lengths, batch=4), expected, 1e-6)
    assert_close(network.predict(x, lengths, average=True, batch=4), means, 1e-6)


def test_an_rbm_follows_contrastive_divergence(device):
    batches = np.random.default_rng(0).random((3, 10, 12), np.float32)
    machine = RBM(12, 20, hidden_bias=-1, on=device)
    draw = graphc.compile(graphc.random.uniform(graphc.Graph(), (10, 20), name="sample"), on="cpu")
    params, velocities, errors = (
        [machine.weights.astype("float64"), np.zeros(12), -np.ones(20)],
        [0] * 3,
        [],
    )
    for v0 in batches:
        w, a, c = params
        p0 = expit(v0 @ w + c)
        v1 = expit((draw().numpy() < p0) @ w.T + a)
        p1 = expit(v1 @ w + c)
        rises = (v0.T @ p0 - v1.T @ p1) / 10, (v0 - v1).mean(0), (p0 - p1).mean(0)
        velocities = [0.9 * v + rise for v, rise in zip(velocities, rises, strict=True)]
        params = [x + 0.1 * v for x, v in zip(params, velocities, strict=True)]
        errors.append(np.mean((v0 - v1) ** 2))
    assert_close(machine.step.loop(visible=batches), errors)
    for actual, expected in zip(machine.graph.params.values(), params, strict=True):
        assert_close(actual, expected, 1e-5)


def test_a_deep_belief_net_learns_and_takes_any_number_of_rows(device):
    data = integers(0, 2, 4, 16, dtype="float32")[integers(0, 4, 70)]
    net = DeepBeliefNet([16, 12, 6], on=device)
    for errors in net.fit(data, epochs=15, batch=16):
        assert errors[-1] < errors[0] / 2
    assert [each.shape for each in net.weights] == [(16, 12), (12, 6)]
    expected = data
    for layer in net.layers:
        expected = expit(expected @ layer.weights + layer.graph.params["hidden_bias"].numpy())
    for rows in (0, 70):
        assert_close(net.transform(data[:rows], batch=32), expected[:rows])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RBM(4, 3).fit(np.ones((5, 6))), r"'visible'.*got shape \(5, 6\)"),
        (lambda: RBM(4, 3).fit(np.ones((0, 4))), "no rows"),
        (lambda: RBM(4, 3).transform(np.ones((5, 4)), batch=0), "batch must be at least 1"),
        (lambda: DeepBeliefNet([4]), "needs visible units and a layer"),
        (lambda: DeepBeliefNet([RBM(4, 3), RBM(2, 2)]), "2 visible units follows one of 3"),
        (lambda: EchoStateNetwork(1, 4, 1).fit(np.ones((5, 6)), 0), r"\(count, time, inputs\)"),
        (lambda: EchoStateNetwork(1, 4, 1).fit(np.ones((5, 6, 1)), np.ones((4, 1))), "rows differ"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(graphc.Error, match=message):
        call()
