"""A recurrent cell that no library has, trained to tell nine speakers apart."""

from pathlib import Path

import numpy as np

import graphc
from graphc import nn, optim

UNITS = 48


def oscillators(state, x):
    """Damped springs, which the input and the other springs push."""
    position, speed = state
    push, damping = graphc.split(nn.dense(position, 2 * UNITS) + nn.dense(x, 2 * UNITS), 2, -1)
    speed = graphc.sigmoid(damping) * speed + 0.5 * (graphc.tanh(push) - position)
    position = position + 0.5 * speed
    return (position, speed), position


g = graphc.Graph()
frames, length = g.input("frames", ("batch", 29, 12)), g.input("length", ("batch",), "int32")
speaker, rest = g.input("speaker", ("batch",), "int32"), g.zeros(("batch", UNITS))
_, positions = graphc.scan(oscillators, (rest, rest), graphc.swapaxes(frames, 0, 1))
is_spoken = g.arange(29)[:, None] < length
logits = nn.dense((positions * is_spoken[..., None]).sum(0) / length[:, None], 9)

data = np.load(Path(__file__).parent / "data" / "japanese_vowels.npz")
train, test = ({key: data[f"{part}_{key}"] for key in g.inputs} for part in ("train", "test"))
result = graphc.train(
    g,
    train,
    minimize=nn.cross_entropy(logits, speaker),
    optimizer=optim.Adam(0.003),
    report={"accuracy": nn.accuracy(logits, speaker)},
    holdout=test,
    batch=30,
    epochs=30,
)
plan = str(graphc.compile(logits).plan(batch=30))
print(
    *(line.strip() for line in plan.splitlines() if "loop of" in line or "because" in line),
    sep="\n",
)
print(f"accuracy: {result['holdout']['accuracy']:.3f}")
