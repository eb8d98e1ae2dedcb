import inspect

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.cli.main import main
from graphc.model import debug
from tests.helpers import integers, normal


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def message_of(program, **inputs):
    with pytest.raises(graphc.Error) as caught:
        program(**inputs)
    return str(caught.value)


def test_the_first_node_is_named_and_the_call_is_undone(device):
    def build(**options):
        g = graphc.Graph()
        x, w = g.input("x", ("batch",)), g.param("w", np.float32(1))
        risky, line = graphc.log(x * w).named("risky"), this_line()
        loss = graphc.sum(graphc.sqrt(nn.dropout(risky, 0.0) + 9) * graphc.random.uniform(g, ()))
        return graphc.compile(loss, updates=optim.Adam().minimize(loss), on=device, **options), line

    (step, line), (plain, _) = build(debug=True), build()
    assert float(step(x=[1, 2, 3])) == float(plain(x=[1, 2, 3]))
    first, last = message_of(step, x=[1, -2, -3]).splitlines()
    made = "made a NaN at [1] (2 of float32[3]), from log(-1.998)"
    assert first == f"{line}: node 'risky' (log) {made}"
    assert last == "The call's updates were not applied."
    for _ in range(2):
        assert float(step(x=[3, 2, 1])) == float(plain(x=[3, 2, 1]))


def test_a_nan_that_is_left_out_is_no_fault_but_its_gradient_is():
    g = graphc.Graph()
    x, y = g.input("x", (2,)), g.input("y", (2,))
    root, line = graphc.sqrt(x).named("root"), this_line()
    safe = graphc.where(x > 0, root, (y / y).named("ratio"))
    program = graphc.compile(safe, on="cpu", debug=True)
    assert program(x=[4, -1], y=[1, 1]).numpy().tolist() == [2, 1]
    assert "'ratio' (divide) made a NaN at [1]" in message_of(program, x=[4, -1], y=[1, 0])
    slopes = graphc.compile(graphc.grad(safe.sum(), [x]), on="cpu", debug=True)
    assert f"{line}: root gradient made a NaN at [1]" in message_of(slopes, x=[4, 0], y=[1, 1])


def test_the_infinity_behind_a_nan_is_named_too():
    x = graphc.Graph().input("x", (1, 3))
    powers = graphc.exp(x).named("powers")
    program = graphc.compile((powers / powers.sum()).named("shares"), on="cpu", debug=True)
    first, second = message_of(program, x=[[0, 100, 1]]).splitlines()
    assert first.endswith("made a NaN at [0, 1] (1 of float32[1, 3]), from divide(inf, inf)")
    assert "node 'powers' (exp) made an infinity at [0, 1]" in second
    assert second.endswith("from exp(100)")


def test_a_product_tells_how_large_its_operands_are():
    g = graphc.Graph()
    program = graphc.compile(g.input("a", (2, 2)) @ g.input("b", (2, 2)), on="cpu", debug=True)
    message = message_of(program, a=[[np.inf, 1], [1, 1]], b=[[0, -3], [1, 1]])
    assert "from matmul(a up to inf, b up to 3)" in message


def test_a_nan_that_comes_from_outside_is_traced_to_its_input_or_param():
    g = graphc.Graph()
    program = graphc.compile(nn.dense(g.input("x", (2, 2)), 2, name="d"), on="cpu", debug=True)
    assert "'x' (input) holds a NaN at [1, 0]" in message_of(program, x=[[1, 1], [np.nan, 1]])
    g.params["d.bias"] = [0, np.nan]
    assert "'d.bias' (param) holds a NaN at [1]" in message_of(program, x=np.ones((2, 2)))


@pytest.mark.parametrize("reverse", [False, True])
def test_in_nested_scans_the_steps_are_named(reverse):
    g = graphc.Graph()
    xs, offset = g.input("xs", (3, 4)), graphc.exp(g.input("zero", ()))

    def row(total, row):
        return graphc.scan(lambda t, x: (t + graphc.log(x + offset), t), total, row)

    last, _ = graphc.scan(row, g.zeros(()), xs, reverse=reverse)
    data = np.ones((3, 4))
    data[0, 2] = data[2, 1] = -5
    message = message_of(graphc.compile(last, on="cpu", debug=True), xs=data, zero=0)
    outer, inner = (2, 1) if reverse else (0, 2)
    assert message.endswith(f"step {outer}, in the scan's step {inner}, from log(-4)")


def test_a_loop_stops_at_the_step_that_fails():
    g = graphc.Graph()
    x, total = g.input("x", ()), g.param("total", np.float32(0))
    program = graphc.compile((), updates={total: total + graphc.sqrt(x)}, on="cpu", debug=True)
    assert "from sqrt(-1)" in message_of(program.loop, x=[4, 9, -1, 16])
    assert float(g.params["total"]) == 5


@pytest.mark.parametrize("options", [{"on": "cpu/2", "parallel": "data"}, {"on": "cpu"}])
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_every_kind_of_layer_can_be_searched(options, precision):
    g = graphc.Graph()
    ids, scale = g.input("ids", ("batch", 6), "int32"), g.input("scale", ())
    x = nn.lstm(nn.dropout(nn.embedding(ids, 9, 8), 0.2), 8)[0][:, None]
    x = nn.max_pool2d(nn.batch_norm(nn.conv2d(nn.attention(x, x, x), 2, 3)), 2)
    loss = graphc.sqrt(graphc.mean(x * x) * scale).named("loss")
    updates = optim.Adam(lazy=True).minimize(loss)
    step = graphc.compile(loss, updates=updates, precision=precision, debug=True, **options)
    assert float(step(ids=integers(0, 9, 4, 6), scale=1)) > 0
    before = {name: array.numpy() for name, array in g.params.items()}
    assert "'loss' (sqrt) made a NaN" in message_of(step, ids=integers(0, 9, 4, 6), scale=-1)
    np.testing.assert_equal({name: array.numpy() for name, array in g.params.items()}, before)


def test_a_nan_that_numpy_does_not_make_is_still_an_error(monkeypatch):
    monkeypatch.setattr(debug, "first_nan", lambda *_: None)
    program = graphc.compile(graphc.log(graphc.Graph().input("x", (4,))), on="cpu", debug=True)
    assert "output 0 has a NaN, but none when NumPy" in message_of(program, x=-abs(normal(4)))


MODEL = """graphc: 1
inputs: {x: {shape: [batch]}}
params: {w: {shape: [], init: 5}}
nodes:
  scaled: {op: multiply, in: [x, w]}
  root: {op: sqrt, in: [scaled]}
  loss: {op: mean, in: [root]}
outputs: [root]
train: {minimize: loss, optimizer: {op: sgd, lr: 10}, batch: 1, epochs: 9}
"""


def test_the_commands_name_the_line_of_the_model_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.yaml").write_text(MODEL)
    np.save("good.npy", np.ones(5))
    np.save("bad.npy", [1, -1])
    train = ["train", "model.yaml", "--data", "good.npy", "--on", "cpu"]
    assert main(train) == 2
    assert "the loss is nan in step 3 of epoch 1" in capsys.readouterr().err
    assert main([*train, "--debug"]) == 2
    message = capsys.readouterr().err
    assert "step 3 of epoch 1 has a NaN" in message
    assert "\nmodel.yaml:6: node 'root' (sqrt) made a NaN, from sqrt(-0.24" in message
    assert main(["run", "model.yaml", "--data", "bad.npy", "--on", "cpu", "--debug"]) == 2
    assert "model.yaml:6: node 'root' (sqrt) made a NaN at [1]" in capsys.readouterr().err
