import re

import numpy as np
import pytest
import yaml

import graphc
from tests.helpers import EXAMPLES, assert_close, normal, to_numpy

MODEL = """\
graphc: 1
args: {base: 2, depth: 3}
inputs:
  x: {shape: [batch, 2 * $base]}
blocks:
  mlp:
    in: [x]
    args: {units: required, inner: 2 * $units}
    nodes:
      up: {op: dense, in: x, units: $inner, activation: tanh}
      down: {op: dense, in: up, units: $units}
  residual:
    in: [x, gain]
    args: {units: 3 * $base, project: false}
    nodes:
      mlp: {op: mlp, in: x, units: $units}
      skip.0: {op: dense, in: x, units: $units, bias: false, when: $project}
      scaled: {op: multiply, in: [mlp, gain]}
      sum: {op: add, in: [scaled, skip.0]}
nodes:
  y: {op: identity, in: h}
  h: {op: residual, in: [x, 0.5], repeat: $depth, first: {project: true}}
outputs: [y, h.0, h.1.mlp.up]
"""
X = normal(5, 4)


@pytest.fixture
def load(tmp_path):
    def load(text, **args):
        (tmp_path / "model.yaml").write_text(text)
        return graphc.load(tmp_path / "model.yaml", args)

    return load


def outputs(g):
    return to_numpy(graphc.compile(g.outputs, on="cpu")(x=X))


def model(nodes, blocks="{}", outputs="y"):
    head = "graphc: 1\ninputs: {x: {shape: [batch, 4]}}"
    return f"{head}\nblocks: {blocks}\nnodes: {nodes}\noutputs: [{outputs}]"


def test_nested_and_repeated_blocks_compute_what_they_say(load):
    g = load(MODEL)
    p, hs, ups = to_numpy(dict(g.params)), [X], []
    for name in ("h.0", "h.1", "h.2"):
        ups.append(np.tanh(hs[-1] @ p.pop(f"{name}.mlp.up.weight") + p.pop(f"{name}.mlp.up.bias")))
        down = ups[-1] @ p.pop(f"{name}.mlp.down.weight") + p.pop(f"{name}.mlp.down.bias")
        hs.append(0.5 * down + (X @ p.pop("h.0.skip.0.weight") if name == "h.0" else hs[-1]))
    assert p == {}
    for actual, expected in zip(outputs(g).values(), [hs[3], hs[1], ups[1]], strict=True):
        assert_close(actual, expected)


def test_the_caller_replaces_the_models_arguments(load):
    g = load(MODEL, base=4, depth=2)
    assert (g["x"].shape, g["h.1.mlp.up"].shape, "h.2" in g) == (("batch", 8), ("batch", 24), False)
    with pytest.raises(graphc.Error, match="unknown argument 'dept'; did you mean 'depth'"):
        load(MODEL, dept=2)


def test_any_op_repeats_with_other_options_each_time(load):
    node = "op: dense, in: x, bias: false, init: -1, activation: relu, name: fc"
    g = load(model(f"{{y: {{{node}, repeat: 3, each: {{units: [3, 2, 1]}}, last: {{init: 1}}}}}}"))
    shapes = {name: value.shape for name, value in g.params.items()}
    assert shapes == {"fc.0.weight": (4, 3), "fc.1.weight": (3, 2), "fc.2.weight": (2, 1)}
    assert [x.numpy().max() for x in g.params.values()] == [-1, -1, 1]
    assert_close(outputs(load(model("{y: {op: exp, in: x, repeat: 0}}")))["y"], X)


def test_uses_under_one_name_share_their_params(load):
    nodes = "{w: {op: param, value: 2.0}, d: {op: dense, in: x, units: 4, name: fc}, "
    blocks = f"{{b: {{in: x, nodes: {nodes} y: {{op: multiply, in: [d, w]}}}}}}}}"
    g = load(
        model("{a: {op: b, in: x, repeat: 2, share: true}, y: {op: b, in: a, name: a}}", blocks)
    )
    assert list(g.params) == ["a.w", "a.fc.weight", "a.fc.bias"]
    w = 2 * g.params["a.fc.weight"].numpy()
    assert_close(outputs(g)["y"], X @ w @ w @ w)


def test_several_results_all_feed_the_next_repetition(load):
    blocks = "{fibonacci: {in: [a, b], nodes: {c: {op: add, in: [a, b]}}, out: [b, c]}}"
    g = load(model("{f: {op: fibonacci, in: [x, x], repeat: 5}}", blocks, "f.b, f.c, f.0.c"))
    for actual, factor in zip(outputs(g).values(), [8, 13, 2], strict=True):
        assert_close(actual, X * factor)


def test_a_block_hides_an_op_except_within_itself(load):
    blocks = "{relu: {in: x, nodes: {minus: {op: negative, in: x}, y: {op: relu, in: minus}}}}"
    assert_close(outputs(load(model("{y: {op: relu, in: x}}", blocks)))["y"], np.maximum(-X, 0))


def test_blocks_and_scans_hold_each_other(load):
    blocks = """
  double: {in: x, nodes: {y: {op: dense, in: x, units: 4, init: 0.5, bias: false}}}
  walk:
    in: rows
    args: {times: required}
    nodes:
      loop:
        op: scan
        xs: {row: rows}
        nodes: {twice: {op: double, in: row, repeat: $times}, y: {op: identity, in: twice.1.y}}
        ys: y
    out: loop.y"""
    g = load(model("{y: {op: walk, in: x, times: 2, context: left}}", blocks))
    assert list(g.params) == ["y.loop.twice.0.y.weight", "y.loop.twice.1.y.weight"]
    assert g["y"].site.context == "left"
    assert_close(outputs(g)["y"], np.tile(X.sum(1, keepdims=True), 4))


@pytest.mark.parametrize(
    ("formula", "value"),
    [
        ("($n + 1) * 2 - $n // 4", 13),
        ("$n / 3", 2),
        ("$n / 4", 1.5),
        ("2 ** $n % 10", 4),
        ("(-$n + 10) ** -0.5", 0.5),
        ("$n > 1", True),
        ("not $n == 6", False),
    ],
)
def test_arithmetic(load, formula, value):
    g = load("args: {n: 6}\n" + model(f"{{y: {{op: constant, value: {formula}}}}}"))
    actual = outputs(g)["y"].item()
    assert (actual, type(actual)) == (value, type(value))


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("units: $inner", "units: $iner", 10, "'h.0.mlp.up' (dense): unknown argument 'iner'"),
        ("units: $inner", "units: $inner / 5", 10, "units must be a whole number, not 2.4"),
        ("units: $inner", "units: $inner // 0", 10, "divides by zero"),
        ("units: $inner", "units: $inner ** 99", 10, "too large"),
        ("units: $inner", "units: print($inner)", 10, "is not arithmetic"),
        ("units: $inner", "units: $inner.real", 10, "is not arithmetic"),
        ("units: $inner", "units: $inner; 1", 10, "is not arithmetic"),
        ("op: mlp, in: x, units: $units", "op: mlp, in: x", 16, "needs the argument 'units'"),
        ("op: mlp, in: x", "op: mlp, in: [x, x]", 16, "2 operands, but mlp takes x"),
        ("op: mlp, in: x", "op: residual, in: x", 16, "itself: residual -> residual"),
        ("op: residual", "op: residal", 22, "did you mean 'residual'"),
        ("{project: true}", "{projet: true}", 22, "did you mean 'project'"),
        ("{project: true}", "{project: 1}", 17, "when must be true or false"),
        ("{project: true}", "{}", 19, "'h.0.sum' (add): shapes do not broadcast"),
        ("first: {project: true}", "each: {units: [1]}", 22, "a list of 3 values"),
        ("repeat: $depth", "repeat: -1", 22, "at least 0"),
        ("repeat: $depth", "repeat: 1000000000", 22, "more than 100,000 nodes"),
        ("[mlp, gain]", "[mlp, y]", 18, "unknown node 'y'"),
        ("project: false", "repeat: false", 14, "no argument can"),
        ("in: [x, gain]", "in: [x, sum]", 13, "'sum' is taken"),
        ("in: [x, gain]", "out: total", 13, "unknown node 'total'"),
        ("in: [x, gain]", "inputs: [x, gain]", 13, "unknown key 'inputs'"),
    ],
)
def test_mistakes_name_their_line(load, old, new, line, message):
    with pytest.raises(graphc.Error, match=rf"^\S*model.yaml:{line}: .*{re.escape(message)}"):
        load(MODEL.replace(old, new))


def test_sorting_a_blocks_keys_is_warned_of_once(load):
    nodes = {
        "linear": {"op": "dense", "in": "x", "units": 4},
        "act": {"op": "relu", "in": "linear"},
    }
    blocks = yaml.safe_dump({"layer": {"in": ["x"], "nodes": nodes}}, default_flow_style=True)
    text = model("{y: {op: layer, in: x, repeat: 3}}", " ".join(blocks.split()))
    with pytest.warns(UserWarning, match="nothing uses the node 'act'.*say `out: act`") as caught:
        load(text)
    assert [each.filename for each in caught] == [__file__]
    assert str(caught[0].message).partition(": ")[0].endswith("model.yaml:3")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("last", "wanted"),
    [
        ("{op: add, in: [x, side]}", "y"),
        ("{op: add, in: [x, side], when: false}", "y"),
        ("{op: add, in: [x, $other]}", "y"),
        ("{op: scan, carry: {h: side}, next: {h: h}, length: 2}", "y.last.h"),
        ("{op: relu, in: x}", "y, y.side"),
    ],
)
def test_a_node_that_is_used_in_any_way_is_not_warned_of(load, last, wanted):
    nodes = f"{{side: {{op: exp, in: x}}, last: {last}}}"
    out = "last.h" if "scan" in last else "last"
    blocks = f"{{layer: {{in: [x], args: {{other: side}}, nodes: {nodes}, out: {out}}}}}"
    assert load(model("{y: {op: layer, in: x}}", blocks, wanted)).outputs


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["convnet", "gpt", "resnet50"])
def test_the_examples_blocks_have_no_unused_node(name):
    assert graphc.load(EXAMPLES / f"{name}.yaml").outputs
