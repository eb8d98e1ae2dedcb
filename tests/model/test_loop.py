"""`program.loop`, against calling the program step by step."""

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from tests.helpers import assert_close, integers, normal, to_numpy

DATA = {"x": normal(7, 12, 9), "label": integers(0, 5, 7, 12), "lr": 0.01}


def classifier(on, **options):
    g = graphc.Graph()
    x, label = g.input("x", ("batch", 9)), g.input("label", ("batch",), "int32")
    logits = nn.dense(nn.dropout(nn.dense(x, 20, activation="tanh"), 0.3), 5)
    loss = nn.cross_entropy(logits, label)
    updates = optim.Adam(g.input("lr", ())).minimize(loss)
    return graphc.compile({"loss": loss, "logits": logits}, updates=updates, on=on, **options)


def steps(rows):
    return {name: x if name == "lr" else x[rows] for name, x in DATA.items()}


def everything(program, results):
    stacked = {key: np.concatenate([each[key] for each in results]) for key in results[0]}
    return stacked | to_numpy(dict(program.graph.params))


def assert_same_as_step_by_step(program):
    reference = classifier("cpu")
    singles = [{k: x.numpy()[None] for k, x in reference(steps(t)).items()} for t in range(7)]
    actual = everything(program, [program.loop(DATA)])
    for name, expected in everything(reference, singles).items():
        assert_close(actual[name], expected, 1e-5, name)


def test_it_equals_the_calls_with_the_same_random_bits(looping):
    assert_same_as_step_by_step(classifier(looping))


@pytest.mark.parametrize("parallel", [None, "data"])
def test_on_several_contexts(parallel, several):
    assert_same_as_step_by_step(classifier(several(2), parallel=parallel))


@pytest.mark.slow
def test_its_bits_do_not_depend_on_how_the_steps_are_divided(looping):
    whole, divided = classifier(looping), classifier(looping)
    pieces = [divided.loop(steps(slice(*ends))) for ends in [(0, 1), (1, 1), (1, 7)]]
    np.testing.assert_equal(everything(divided, pieces), everything(whole, [whole.loop(DATA)]))


def test_a_fault_holds_back_the_updates_from_its_step_on(looping):
    g = graphc.Graph()
    counts, index = g.param("counts", np.zeros(3, "int32")), g.input("index", (), "int32")
    program = graphc.compile(counts, updates={counts: counts.at[index].add(1)}, on=looping)
    with pytest.raises(graphc.Error, match="out of range"):
        program.loop(index=[0, 2, 3, 1, 1]).numpy()
    assert program.loop(index=[1, 1, 1, 1, 1]).numpy()[[0, -1]].tolist() == [[1, 0, 1], [1, 4, 1]]


def test_an_input_that_is_not_needed_can_count_the_steps(device):
    g = graphc.Graph()
    g.input("tick", ())
    total = g.param("total", 1)
    program = graphc.compile(total, updates={total: 2 * total}, on=device)
    assert program.loop(tick=np.zeros(4)).numpy().tolist() == [1, 2, 4, 8]


def counter(on):
    g = graphc.Graph()
    total = g.param("total", 0.0)
    new = total + 1 + graphc.random.uniform(g, ())
    return graphc.compile(new, updates={total: new}, on=on)


def assert_counts_as_calls_do(program):
    reference = counter("cpu")
    looped = np.concatenate([program.loop(count) for count in (3, 0, np.int64(3))])
    assert_close(looped, np.float32([reference() for _ in range(6)]), 1e-6)


def test_a_program_with_no_inputs(device):
    assert_counts_as_calls_do(counter(device))


def test_a_program_with_no_inputs_on_several_contexts():
    assert_counts_as_calls_do(counter("cpu/2"))


def test_a_number_of_steps_beside_inputs():
    g = graphc.Graph()
    total = g.param("total", 0.0)
    program = graphc.compile(total, updates={total: total + g.input("steps", ())}, on="cpu")
    assert program.loop(3, steps=10).tolist() == [0, 10, 20]
    assert program.loop(2, steps=[1, 2]).tolist() == [30, 31]
    for count, message in [(3, "'steps' has 2, the call has 3"), (-1, "be -1"), (True, "by name")]:
        with pytest.raises(graphc.Error, match=message):
            program.loop(count, steps=[1, 2])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (steps(0), "needs an input with an extra first axis"),
        (DATA | {"lr": [0.1, 0.2]}, "steps differ: .*'x' has 7.*'lr' has 2"),
        (DATA | {"x": normal(7, 12, 8)}, r"input 'x'.*got shape \(12, 8\)"),
    ],
)
def test_mistakes(inputs, message):
    with pytest.raises(graphc.Error, match=message):
        classifier("cpu").loop(inputs)
