"""`value.eval`, and the reprs of graphs and programs."""

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from tests.helpers import assert_close, normal, to_numpy

X = normal(6, 3)


def noisy_net(on, **options):
    g = graphc.Graph()
    x = g.input("x", ("batch", 3))
    y = nn.dropout(nn.batch_norm(nn.dense(x, 4, name="layer"), name="norm"), 0.5)
    loss = ((y + graphc.random.normal(g, (4,)).named("noise")) ** 2).mean().named("loss")
    return g, graphc.compile({"cost": loss}, updates=optim.Adam().minimize(loss), on=on, **options)


def test_eval_uses_the_present_params_where_they_are(device):
    g, step = noisy_net(device)
    step(x=X)
    result = g["layer"].eval(x=X)
    assert result.context == device
    assert_close(result.numpy(), X @ g.params["layer.weight"] + g.params["layer.bias"], 1e-6)


@pytest.mark.parametrize("options", [{"on": "cpu"}, {"on": "cpu/2", "parallel": "data"}], ids=str)
def test_training_does_not_notice_eval(options, tmp_path):
    def trained(looks):
        g, step = noisy_net(**options)
        for _ in range(3):
            for _ in range(looks):
                g["loss"].eval(x=2 * X)
            step(x=X)
        g.save(tmp_path / "state")
        shards = {name: len(x.shards) for name, x in g.params.items()}
        return to_numpy(dict(g.params)), shards, (tmp_path / "state").read_bytes()

    np.testing.assert_equal(trained(looks=1), trained(looks=0))


def test_eval_shows_the_next_random_numbers(device):
    draw = graphc.compile(noise := graphc.random.uniform(graphc.Graph(), 4), on=device)
    earlier = draw()
    first, second = noise.eval(), noise.eval()
    assert earlier.tolist() != first.tolist() == second.tolist() == draw().tolist()


def test_eval_copies_no_param_and_leaves_none_to_be_copied():
    g = graphc.Graph()
    w = g.param("w", np.zeros(100_000, "float32"))
    step = graphc.compile((), updates={w: w + 1}, on="cpu")
    step()
    address, context, sizes = g.params["w"].buffer.address, step.contexts[0], []
    with pytest.MonkeyPatch.context() as patch:
        allocate = context.allocate
        patch.setattr(context, "allocate", lambda n: sizes.append(n) or allocate(n))
        assert w[7].eval() == 1
    context.sync()
    step()
    assert max(sizes) < 1000 and g.params["w"].buffer.address == address


def test_a_fault_in_eval_is_raised_at_once_and_holds_back_no_update():
    g = graphc.Graph()
    w, index = g.param("w", np.float32([1, 2])), g.input("self", (), "int32")
    step = graphc.compile(w[index], updates={w: w + 1}, on="cpu")
    step(self=0)
    with pytest.raises(graphc.Error, match="out of range"):
        w[index].eval(self=2)
    step(self=0)
    assert w.eval().tolist() == [3, 4]


def test_mistakes_in_eval():
    g, _ = noisy_net("cpu")
    with pytest.raises(graphc.Error, match=r"input 'x'.*missing"):
        g["loss"].eval()
    with pytest.raises(graphc.Error, match="only inside its scan's step"):
        graphc.scan(lambda carry, x: (carry, x.eval(x=X)), None, g["x"])
    g.close()
    with pytest.raises(graphc.Error, match="closed"):
        g["loss"].eval(x=X)


def test_the_repr_of_a_program():
    g = graphc.Graph()
    x, w, _ = g.input("x", ("batch", 3)), g.param("w", X[0]), g.input("unused", ())
    loss = (x @ w).sum().named("loss")
    updates = optim.Adam().minimize(loss)
    step = graphc.compile({"cost": loss}, updates=updates, on="cpu/2", parallel="data")
    assert repr(step).splitlines() == [
        "Program(on cpu/2#0, cpu/2#1, training, precision float32, data parallel)",
        "  inputs   x: float32[batch, 3]",
        "  outputs  cost: float32[]",
        "  updates  w: float32[3]",
    ]
    assert repr(graphc.compile([w, -w], on="cpu", debug=True)).splitlines() == [
        "Program(on cpu, inference, precision float32, debug)",
        "  outputs  w: float32[3]",
        "           negative: float32[3]",
    ]


def test_the_repr_of_a_large_graph_fits_a_screen_and_draws_no_weights():
    g = graphc.Graph()
    for number in range(100):
        g.param(f"w{number}", shape=(1024, 1024), init=lambda *_: pytest.fail("drawn"))
    lines = repr(g).splitlines()
    assert lines[0] == "Graph(100 nodes, 104,857,600 parameters in 400.0 MiB)"
    assert [line.split(":")[0].split()[-1] for line in lines[1:]] == [
        *("w0", "w1", "w2", "w3", "w4", "more", "w98", "w99")
    ]
    assert lines[6].strip() == "... 93 more"
