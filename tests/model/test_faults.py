"""An index out of range touches no other memory, reaches no param, and is reported."""

import numpy as np
import pytest

import graphc
from graphc import nn, optim

MESSAGE = r"test_faults.py:\d+: node 'lookup' \(take\): an index is out of range: .* -4 to 3"


@pytest.fixture
def model(device):
    g = graphc.Graph()
    table, ids = g.param("table", np.ones((4, 2), "float32")), g.input("ids", (2,), "int64")
    loss = graphc.sum(graphc.take(table, ids, axis=0).named("lookup"))
    step = graphc.compile(loss, updates=optim.SGD(1, momentum=0.5).minimize(loss), on=device)
    return g, step


@pytest.mark.parametrize("index", [4, -5, 2**32, -(2**62)])
@pytest.mark.parametrize("notice", ["read", "call", "param", "save", "other program"])
def test_the_next_use_raises_and_the_program_carries_on(model, notice, index, tmp_path):
    g, step = model
    other = graphc.compile([], updates={"table": g["table"] * 7}, on=step.contexts)
    sound, spoiled = step(ids=[0, 1]), step(ids=[0, index])
    uses = {
        "read": lambda: float(spoiled),
        "call": lambda: [step(ids=[0, 1]) for _ in range(20)][-1].sync(),
        "param": lambda: g.params["table"],
        "save": lambda: g.save(tmp_path / "weights"),
        "other program": other,
    }
    with pytest.raises(graphc.Error, match=MESSAGE):
        uses[notice]()
    assert g.params["table"].numpy()[:, 0].tolist() == [0, 0, 1, 1]
    assert float(step(ids=[2, 3])) == float(sound) == 4
    assert g.params["table"].numpy()[:, 0].tolist() == [-0.5, -0.5, 0, 0]
    with pytest.raises(graphc.Error, match=MESSAGE):
        spoiled.numpy()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_that_is_no_class(label, device):
    g = graphc.Graph()
    loss = nn.cross_entropy(g.input("logits", (1, 3)), g.input("label", (1,), "int8"))
    with pytest.raises(graphc.Error, match=r"cross_entropy: .* 0 to 2"):
        float(graphc.compile(loss, on=device)(logits=[[1, 2, 3]], label=[label]))


def test_each_axis_of_an_index_is_checked_by_itself(device):
    g = graphc.Graph()
    i, j = g.input("i", (), "int32"), g.input("j", (), "int32")
    with pytest.raises(graphc.Error, match="-3 to 2"):
        graphc.compile(g.zeros((5, 3)).at[i, j].set(1), on=device)(i=0, j=3).numpy()
