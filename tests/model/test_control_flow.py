"""`cond` and `while_loop`: results, gradients, effects, and what does not run."""

import signal

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.ops.linalg import MatMul
from tests.helpers import assert_close, declare, evaluate, integers, normal, to_numpy


def collatz(n):
    def step(state):
        n, count = state
        return graphc.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return graphc.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


COLLATZ = {1: 0, 2: 1, 6: 8, 27: 111}


def test_a_loop_takes_the_steps_that_its_data_asks_for(device):
    program = graphc.compile(collatz(graphc.Graph().input("n", (), "int32")), on=device)
    assert {n: int(program(n=n)) for n in COLLATZ} == COLLATZ
    assert program.loop(n=list(COLLATZ)).tolist() == list(COLLATZ.values())
    assert "while loop, in a conditional node" in str(program.plan())


def test_examples_end_at_different_steps(device):
    n = graphc.Graph().input("n", ("batch",), "int32")
    program = graphc.compile(graphc.vmap(collatz)(n), on=device, dynamic={"batch": 6})
    assert program(n=list(COLLATZ)).tolist() == list(COLLATZ.values())
    assert program(n=np.zeros(0, "int32")).tolist() == []


def test_each_context_loops_on_its_own_rows(several):
    n = graphc.Graph().input("n", ("batch",), "int32")
    outputs = graphc.vmap(collatz)(n), collatz(n.max())
    found = graphc.compile(outputs, on=several(2), parallel="data")(n=list(COLLATZ))
    assert [each.tolist() for each in found] == [list(COLLATZ.values()), 111]


def test_loops_nest_in_each_other_and_in_scans(looping):
    def model(xs, w):
        def settled(h, x):
            def step(state):
                inner, _ = graphc.scan(
                    lambda h, x: (graphc.tanh(h @ w + x), None), state["h"], xs, reverse=True
                )
                return {
                    "h": inner + x,
                    "left": state["left"] - 1,
                    "n": state["n"] + collatz(state["left"]),
                }

            left = (x[0, 0] > 0) + 2
            last = graphc.while_loop(lambda s: s["left"] > 0, step, {"h": h, "left": left, "n": 0})
            return last["h"], last["n"]

        return graphc.scan(settled, xs[0], xs)

    xs, w = normal(4, 2, 8), normal(8, 8) / 4
    h = xs[0]
    for x in xs:
        for _ in range(2 + (x[0, 0] > 0)):
            for each in xs[::-1]:
                h = np.tanh(h @ w + each)
            h = h + x
    last, counts = evaluate(model, xs, w, on=looping)
    assert_close(last, h, 1e-5)
    assert counts.tolist() == [8 if x[0, 0] > 0 else 1 for x in xs]


def test_a_dynamic_scan_within_a_loop(device):
    def step(state):
        _, totals = graphc.scan(lambda c, x: (graphc.sort(c + x)[::-1], c), state, xs, reverse=True)
        return totals.sum(0) + 1

    xs = graphc.Graph().input("xs", ("time", 2))
    last = graphc.while_loop(lambda x: x.sum() < 50, step, xs.sum(0))
    padded = graphc.compile(last, on=device, dynamic={"time": 5})
    for time in (5, 2, 3):
        feed = {"xs": integers(0, 3, time, 2)}
        assert padded(feed).tolist() == graphc.compile(last, on="cpu")(feed).tolist()


def test_carries_may_trade_places_and_be_written_in_place(device):
    def model(table):
        def step(state):
            a, b, n, table = state
            return b, a + b, n + 1, table.at[n].set(a)

        return graphc.while_loop(lambda s: s[0] < 20, step, (0, 1, 0, table))[3]

    found = evaluate(model, np.full(10, -1), on=device)
    assert found.tolist() == [0, 1, 1, 2, 3, 5, 8, 13, -1, -1]


@pytest.mark.parametrize(("most", "steps"), [(0, 0), (2, 2), (9, 4)])
def test_a_bounded_loop_has_gradients(most, steps, device):
    def model(x, w):
        # Beyond the last step the root would be NaN.
        y, _ = graphc.while_loop(
            lambda s: s[1] > 0,
            lambda s: (s[0] * w + 0 * graphc.sqrt(s[1] * w - 1), s[1] - 1),
            (x, 4.0),
            max_steps=most,
        )
        first = graphc.grad(y, [x, w])
        return y, *first, *graphc.grad(first[1], [w]), *graphc.jvp([y], [w], [1.0])

    x, w, n = 3.0, 1.5, steps
    slope = n * x * w ** (n - 1)
    expected = [x * w**n, w**n, slope, n * (n - 1) * x * w ** (n - 2), slope]
    assert evaluate(model, x, w, on=device) == pytest.approx(expected, rel=1e-12)


def test_an_unbounded_loop_has_a_jvp_but_no_gradient():
    (x,), feed = declare(1.5)
    y = graphc.while_loop(lambda y: y < 10, lambda y: y * x, x)
    assert float(graphc.compile(*graphc.jvp([y], [x], [1.0]), on="cpu")(feed)) == 6 * 1.5**5
    with pytest.raises(graphc.Error, match="gradients only if it has max_steps"):
        graphc.grad(y, [x])


def test_the_other_branch_may_have_nans_and_bad_indices(device):
    g = graphc.Graph()
    x, at, table = (
        g.input("x", ()),
        g.input("at", (), "int32"),
        g.param("table", np.float32([4, 9])),
    )
    y = graphc.cond(x > 0, lambda x: graphc.sqrt(x * table[at]), lambda x: graphc.log(-x), x)
    program = graphc.compile([y, *graphc.grad(y, [x, table])], on=device)
    assert [each.tolist() for each in program(x=-1, at=7)] == [0, -1, [0, 0]]
    assert [each.tolist() for each in program(x=4, at=0)] == [4, 0.5, [0.5, 0]]
    with pytest.raises(graphc.Error, match="out of range"):
        program(x=4, at=7)[0].numpy()


def test_only_steps_that_run_check_their_indices(device):
    g = graphc.Graph()
    links, start = g.input("links", (4,), "int32"), g.input("start", (), "int32")
    program = graphc.compile(
        graphc.while_loop(lambda n: n < 50, lambda n: links[n], start), on=device
    )
    assert [int(program(links=[2, 60, 1, 9], start=n)) for n in (0, 77)] == [60, 77]
    with pytest.raises(graphc.Error, match="out of range"):
        int(program(links=[80, 60, 1, 9], start=3))


def test_a_loop_in_the_other_branch_does_not_start(device):
    n = graphc.Graph().input("n", (), "int32")
    program = graphc.compile(graphc.cond(n > 0, collatz, lambda n: -1, n), on=device)
    assert [int(program(n=n)) for n in (0, 6)] == [-1, 8]


def experts(p, x, a, b):
    y = graphc.cond(p, lambda: graphc.tanh(x @ a) @ a, lambda: graphc.relu(x @ b))
    return y, *graphc.grad(graphc.sum(y * y), [a, b])


@pytest.mark.parametrize("p", [True, False])
@pytest.mark.filterwarnings("ignore:the loss does not depend")
def test_branches_with_products_of_their_own(p, device):
    arrays = normal(300, 64), normal(64, 64) / 8, normal(64, 64, seed=1) / 8
    expected = evaluate(lambda *arrays: experts(p, *arrays), *arrays)
    for pair in zip(evaluate(experts, p, *arrays, on=device), expected, strict=True):
        assert_close(*pair, 1e-5)


@pytest.mark.parametrize(("p", "products"), [(True, 5), (False, 2)])
def test_only_the_chosen_branch_runs_its_products(p, products, monkeypatch):
    def counted(op, *operands):
        ran.append(op)
        return real(op, *operands)

    ran, real = [], MatMul.evaluate
    monkeypatch.setattr(MatMul, "evaluate", counted)
    evaluate(experts, p, normal(8, 16), normal(16, 16), normal(16, 16))
    assert len(ran) == products


def test_every_step_draws_anew(device):
    def draws(g):
        def step(state):
            return state[0] + 1, state[1].at[state[0]].set(graphc.random.uniform(g, ()))

        return graphc.while_loop(lambda s: s[0] < 3, step, (0, g.zeros(3)))[1]

    def outer(state):
        return state[0] + 1, state[1].at[state[0]].set(draws(g))

    g = graphc.Graph()
    _, table = graphc.while_loop(lambda s: s[0] < 2, outer, (0, g.zeros((2, 3))))
    assert len(np.unique(graphc.compile(table, on=device).loop(9).numpy())) == 54


def running_means(build, x, **options):
    g = graphc.Graph()
    loss = graphc.sum(build(g.input("x", x.shape), lambda x: nn.batch_norm(x, name="norm")) ** 3)
    graphc.compile(loss, updates=optim.SGD(0.1).minimize(loss), **options)(x=x)
    return np.stack(
        to_numpy([g.params[f"norm.{x}"] for x in ("running_mean", "running_var", "weight")])
    )


def in_scans(xs, norm):
    def inner(c, x):
        return graphc.cond(x[0, 0] > 0, lambda: norm(x + c), lambda: c), None

    return graphc.scan(
        lambda c, x: (graphc.scan(inner, c, x, reverse=True)[0], None), xs[0, 0], xs
    )[0]


def test_batch_norm_follows_each_step_that_runs(looping):
    def unrolled(xs, norm):
        c = xs[0, 0]
        for at in ((i, j) for i in range(2) for j in (2, 1, 0) if data[i, j, 0, 0] > 0):
            c = norm(xs[at] + c)
        return c

    data = normal(2, 3, 5, 4)
    assert 1 < (data[:, :, 0, 0] > 0).sum() < 6
    assert_close(
        running_means(in_scans, data, on=looping), running_means(unrolled, data, on="cpu"), 1e-5
    )


def test_values_are_printed_in_the_order_of_their_steps(device, capsys):
    def step(c, x):
        c = graphc.printed(c + x, "sum")
        return graphc.cond(x > 1, lambda: graphc.printed(2 * c, "twice"), lambda: c), None

    def model(xs):
        total = graphc.scan(step, 0.0, xs, reverse=True)[0]
        halved = graphc.while_loop(lambda x: x > 4, lambda x: graphc.printed(x / 2, "half"), total)
        return graphc.printed(halved, "last"), *graphc.grad(total, [xs])

    (xs,), feed = declare(np.float32([1, 3, 2]))
    assert graphc.compile(model(xs), on=device)(feed)[1].tolist() == [1, 2, 4]
    assert capsys.readouterr().out.splitlines() == [
        *("sum[2]: 2.0", "twice[2]: 4.0", "sum[1]: 7.0", "twice[1]: 14.0", "sum[0]: 15.0"),
        *("half[0]: 7.5", "half[1]: 3.75", "last: 3.75"),
    ]


def test_a_loop_of_calls_prints_each(capsys):
    x = graphc.Graph().input("x", ("n",), "int32").named("ids")
    graphc.compile(graphc.printed(x, "x"), on="cpu", dynamic=True).loop(x=[[1, 2], [3, 4]])
    assert capsys.readouterr().out == "x[0]: [1 2]\nx[1]: [3 4]\n"


def test_a_loop_that_never_ends_can_be_interrupted(device):
    def interrupt(*_):
        raise KeyboardInterrupt

    g = graphc.Graph()
    calls, count = g.param("calls", np.int32(0)), collatz(g.input("n", (), "int32"))
    program = graphc.compile(count, updates={calls: calls + 1}, on=device)
    assert int(program(n=6)) == 8
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        endless = program(n=0)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            int(endless)
    finally:
        signal.signal(signal.SIGALRM, previous)
    with pytest.raises(graphc.Error, match="while_loop: the loop was interrupted"):
        int(endless)
    assert (int(program(n=27)), int(g.params["calls"])) == (111, 2)


def test_a_loop_can_be_drawn():
    program = graphc.compile(collatz(graphc.Graph().input("n", (), "int32")), on="cpu")
    assert "while loop" in graphc.draw(program).svg


def test_a_loop_can_be_profiled(cuda_device):
    program = graphc.compile(collatz(graphc.Graph().input("n", (), "int32")), on=cuda_device)
    measured = graphc.profile(program, n=27)
    assert sum(row.runs for row in measured.kernels) == len(program.plan().kernels)


def test_networkx_holds_both():
    g = graphc.Graph()
    collatz(g.input("n", (), "int32")).named("steps")
    assert int(graphc.from_networkx(g.to_networkx())["steps"].eval(n=27)) == 111


MODEL = """
graphc: 1
inputs:
  start: {shape: [], dtype: int32}
nodes:
  walk:
    op: while_loop
    carry: {n: start, steps: 0, more: true}
    while: more
    nodes:
      odd: {op: remainder, in: [n, 2]}
      move:
        op: cond
        predicate: odd
        nodes:
          half: {op: floor_divide, in: [n, 2]}
          thrice: {op: multiply, in: [n, 3]}
          up: {op: add, in: [thrice, 1]}
        if_true: {n: up}
        if_false: {n: half}
      count: {op: add, in: [steps, 1]}
      again: {op: not_equal, in: [move.n, 1]}
    next: {n: move.n, steps: count, more: again}
outputs: [walk.steps]
"""


def loaded(tmp_path, old="", new=""):
    (path := tmp_path / "m.yaml").write_text(MODEL.replace(old, new))
    return graphc.compile(graphc.load(path).outputs, on="cpu")


def test_in_a_model_file(tmp_path):
    assert int(loaded(tmp_path)(start=27)["walk.steps"]) == 111
    bounded = loaded(tmp_path, "while: more", "while: more\n    max_steps: 5")
    assert int(bounded(start=27)["walk.steps"]) == 5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("while: more", "while: again", "carry 'again'"),
        ("    while: more\n", "", "`while` must name the carry"),
        ("if_false: {n:", "if_false: {m:", "must name the same results"),
        ("predicate: odd", "predicate: od", "'od'"),
        ("predicate: odd", "in: [odd]", "not under `in`"),
        ("while: more", "until: more", "key 'until'"),
    ],
)
def test_mistakes_in_a_model_file(old, new, message, tmp_path):
    with pytest.raises(graphc.Error, match=message):
        loaded(tmp_path, old, new)


def test_a_block_may_be_called_cond(tmp_path):
    (path := tmp_path / "m.yaml").write_text(
        "graphc: 1\ninputs: {x: {shape: []}}\n"
        "blocks: {cond: {in: [a], nodes: {b: {op: negative, in: [a]}}, out: [b]}}\n"
        "nodes: {y: {op: cond, in: [x]}}"
    )
    assert float(graphc.load(path)["y"].eval(x=2)) == -2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: graphc.cond(x, abs, abs, x), "the predicate must be one number, and is"),
        (lambda x: graphc.cond(x[0], abs, graphc.sum, x), r"one branch returns float32\[2\], and"),
        (lambda x: graphc.cond(x[0], abs, lambda x: [x], x), "the same structure"),
        (lambda x: graphc.cond(x[0], x, abs), "a branch must be a function"),
        (lambda x: graphc.while_loop(abs, abs, x), "the condition must be one number"),
        (lambda x: graphc.while_loop(graphc.any, graphc.sum, x), "enters the body as"),
        (lambda x: graphc.while_loop(graphc.any, lambda x: None, x), "the structure of init"),
        (lambda x: graphc.while_loop(graphc.any, abs, x, max_steps=-1), "max_steps must be from"),
        (lambda x: graphc.while_loop(bool, abs, 1), "init needs a value of a graph"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(graphc.Error, match=message):
        build(graphc.Graph().input("x", (2,)))


def test_eval_prints_too(capsys):
    assert graphc.printed(graphc.Graph().arange(2) + 1, "x").eval().tolist() == [1, 2]
    assert capsys.readouterr().out == "x: [1 2]\n"
