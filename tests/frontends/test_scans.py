import numpy as np
import pytest

import graphc
from graphc import nn
from tests.helpers import assert_close, normal, to_numpy

MODEL = """\
graphc: 1
inputs:
  frames: {shape: [time, 2, 3]}
params:
  gain: {shape: [3], init: uniform}
nodes:
  loss: {op: sum, in: [walk.total]}
  walk:
    op: scan
    reverse: true
    carry: {h: start}
    xs: {x: frames}
    nodes:
      new: {op: add, in: [inner.c, mixed]}
      mixed: {op: dense, in: [h], units: 3, activation: tanh}
      total: {op: sum, in: [mixed.weight]}
      inner:
        op: scan
        carry: {c: x}
        length: 2
        nodes: {scaled: {op: multiply, in: [c, gain]}}
        next: {c: scaled}
    next: {h: new}
    ys: [new, total]
  start: {op: ones, shape: [2, 3]}
  memory: {op: lstm, in: [walk.new], hidden_size: 4, lengths: spans}
  spans: {op: remainder, in: [counts, 3]}
  counts: {op: arange, stop: time}
outputs: [walk.h, walk.new, memory.2]
"""
FRAMES = normal(4, 2, 3)


def load(tmp_path, old="", new=""):
    (path := tmp_path / "model.yaml").write_text(MODEL.replace(old, new))
    return graphc.load(path)


def test_a_model_file_has_scans_within_scans(tmp_path):
    g = load(tmp_path)
    results = to_numpy(graphc.compile(g.outputs, on="cpu")(frames=FRAMES))
    w, gain, hs = g.params["walk.mixed.weight"].numpy(), g.params["gain"].numpy(), [np.ones((2, 3))]
    for x in FRAMES[::-1]:
        hs.append(x * gain**2 + np.tanh(hs[-1] @ w))
    assert_close(results["walk.new"], hs[:0:-1])
    assert_close(results["walk.h"], hs[-1])
    assert results["memory.2"].any(2).tolist() == [[False, True, True, False]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[c, gain]", "[c, gian]", "yaml:8: .*unknown node 'gian'; did you mean 'gain'"),
        (
            "units: 3",
            "units: 3, bais: true",
            "^[^ ]*yaml:15: node 'walk.mixed'.*did you mean 'bias'",
        ),
        ("[inner.c, mixed]", "[inner.c, new]", "yaml:14: .*cycle"),
        ("next: {h: new}", "next: {h: total}", r"yaml:8: .*enters the step as float32\[2, 3\]"),
        ("next: {h: new}", "next: {}", "yaml:8: .*no new value for the carry 'h'"),
        ("next: {h: new}", "next: {hh: new}", "unknown carry 'hh'"),
        ("reverse: true", "revers: true", "did you mean 'reverse'"),
        ("reverse: true", "reverse: 3", "true or false"),
        ("reverse: true", "in: [frames]", "under `carry` and `xs`"),
        ("xs: {x: frames}", "xs: [frames]", "xs must have names and values"),
        ("xs: {x: frames}", "xs: {x: frames, h: frames}", "'h' is given twice"),
        ("ys: [new, total]", "ys: [new, total, h]", "both the last carry and a y"),
        ("in: [walk.total]", "in: [mixed]", "unknown node 'mixed'"),
    ],
)
def test_mistakes(old, new, message, tmp_path):
    with pytest.raises(graphc.Error, match=message):
        load(tmp_path, old, new)


def test_networkx_takes_scans_out_and_back_in(tmp_path):
    g = load(tmp_path)
    step = lambda h, x: (nn.dropout(h + x), h)  # noqa: E731
    noisy, _ = graphc.scan(step, g["start"], g["frames"], reverse=True)
    (slope,) = graphc.grad(g["memory.0"].sum(), [g["gain"]])
    names = [*g.outputs, noisy.named("noisy").site.name, slope.named("slope").site.name]
    results = (
        to_numpy(graphc.compile([each[x] for x in names], on="cpu", training=True)(frames=FRAMES))
        for each in (g, graphc.from_networkx(g.to_networkx()))
    )
    np.testing.assert_equal(*results)
