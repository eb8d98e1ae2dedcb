"""Weighted means, early stopping, the best weights and subsets, in `train` and a model file."""

import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
from scipy import special

import graphc
from graphc import nn, optim
from graphc.cli.main import main
from graphc.model import checkpoint
from graphc.training import checkpointer, epoch
from graphc.training.position import Position
from tests.helpers import integers, normal, to_numpy
from tests.training.test_train import regression, train

X, WEIGHT = normal(23, 3), np.array([1, 4, 0.5])
LABELS = np.where(np.arange(23) % 3, -1, integers(0, 3, 23))
MODEL = """
graphc: 1
args: {rate: 0.2}
inputs:
  x: {shape: [batch, 3]}
  label: {shape: [batch], dtype: int32}
params:
  cache: {shape: [2], persistent: false}
nodes:
  base: {op: dense, in: [x], units: 8}
  drop: {op: dropout, in: [base], p: 0.1}
  head: {op: dense, in: [drop], units: 3}
  loss: {op: cross_entropy, in: [head, label], ignore_index: -1, weight: [1, 4, 0.5]}
  accuracy: {op: accuracy, in: [head, label], ignore_index: -1}
outputs: [head]
train:
  data: data.npz
  holdout: data.npz
  minimize: loss
  batch: 5
  optimizer:
    op: rmsprop
    lr:
      op: join_schedules
      boundaries: [2]
      schedules:
      - {op: linear_schedule, init_value: 0, end_value: $rate, transition_steps: 2}
      - {op: piecewise_constant_schedule, init_value: $rate, boundaries_and_scales: {3: 0.5}}
    accumulation_steps: 3
    ema_decay: 0.5
    param_groups:
    - {params: base.*, trainable: false}
    - {params: head.weight, optimizer: {op: muon, lr: 0.1}, weight_decay: 0}
  save_params: head.*
  monitor: loss
  patience: 2
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X, label=LABELS)
    (tmp_path / "model.yaml").write_text(MODEL)
    return tmp_path / "model.yaml"


def weighted_means(**options):
    """With a rate of zero, each mean is that of all the rows. Some batches count for nothing."""
    g = graphc.Graph()
    logits, labels = g.input("x", ("batch", 3)), g.input("label", ("batch",), "int32")
    nn.accuracy(logits, labels, ignore_index=-1).named("accuracy")
    logits = logits * g.param("scale", np.float32(1))
    nn.cross_entropy(logits, labels, ignore_index=-1, weight=WEIGHT).named("loss")
    data = {"x": X, "label": LABELS}
    options |= {"optimizer": optim.SGD(0, ema_decay=0.5), "report": ["loss", "accuracy"]}
    result = train(g, data, holdout=data, batch=2, epochs=2, patience=5, **options)
    return [*result["losses"], *result["holdout"].values(), result["best"]["value"]]


def assert_means_of_all_rows(means):
    x, labels = X[LABELS >= 0], LABELS[LABELS >= 0]
    losses = -special.log_softmax(x, 1)[range(len(x)), labels]
    loss, accuracy = np.average(losses, weights=WEIGHT[labels]), np.mean(x.argmax(1) == labels)
    assert means == pytest.approx([loss, loss, loss, accuracy, loss], rel=1e-6)


def test_means_over_an_epoch_have_the_divisor_of_all_its_rows(device):
    assert_means_of_all_rows(weighted_means(on=device))


@pytest.mark.parametrize("options", [{"on": "cpu/2", "parallel": "data"}, {"debug": True}])
def test_and_so_they_have_on_several_contexts_and_when_debugging(options):
    assert_means_of_all_rows(weighted_means(**options))


def test_and_among_processes(tmp_path):
    for means in graphc.spawn(lambda: weighted_means(parallel="data", best=tmp_path / "best"), 2):
        assert_means_of_all_rows(means)
    assert safetensors.numpy.load_file(tmp_path / "best") == {"scale": 1}


def walk(ema_decay=None, **options):
    """A param that grows by 1 in each epoch, and is best at 3."""
    w = (g := graphc.Graph()).param("w", np.float32(0))
    loss = (-w * g.input("x", ("batch",)).mean()).named("loss")
    abs(w - 3).named("distance"), (-abs(w - 3)).named("nearness")
    options = {"monitor": "distance", "mode": "min", "patience": 2, "epochs": 9} | options
    optimizer, data = optim.SGD(1, ema_decay=ema_decay), {"x": np.ones(2)}
    result = train(g, data, minimize=loss, holdout=data, optimizer=optimizer, **options)
    assert float(g.params["w"]) == result["epochs"]
    return result["epochs"], result["best"]["epoch"], result["stopped_early"]


@pytest.mark.parametrize(
    ("options", "expected", "kept"),
    [
        ({}, (5, 3, True), 3),
        ({"monitor": "nearness", "mode": "max", "patience": 1}, (4, 3, True), 3),
        ({"min_delta": 1.5, "patience": 1}, (2, 1, True), 1),
        ({"patience": None}, (9, 3, False), 3),
        ({"epochs": 5}, (5, 3, False), 3),
        ({"monitor": None, "mode": None}, (9, 9, False), 9),
        ({"ema_decay": 0.5}, (6, 4, True), 3.125),
    ],
)
def test_early_stopping_and_the_best_weights(options, expected, kept, tmp_path):
    assert walk(best=tmp_path / "best", **options) == expected
    assert safetensors.numpy.load_file(tmp_path / "best") == {"w": kept}
    assert json.loads(checkpoint.read_notes(tmp_path / "best")["best"])["epoch"] == expected[1]


def test_a_resumed_run_remembers_its_best_epoch_unless_it_monitors_something_else(tmp_path):
    files = {"out": tmp_path / "out", "resume": True}
    assert walk(epochs=4, **files) == (4, 3, False)
    assert walk(**files) == walk(**files) == (5, 3, True)
    with pytest.warns(UserWarning, match="until an epoch is better than epoch 3"):
        assert walk(patience=3, best=tmp_path / "best", **files) == (6, 3, True)
    assert walk(monitor="loss", **files) == (9, 9, False)


def test_a_model_file_with_everything_resumes_from_any_step_to_the_same_bytes(model, monkeypatch):
    def run(name, **options):
        g = pickle.loads(pickle.dumps(graphc.load(model)))
        files = {"out": f"{name}.out", "best": f"{name}.best", "resume": True}
        graphc.train(g, epochs=3, on="cpu", progress=False, **files, **options)
        return [(model.parent / files[key]).read_bytes() for key in ("out", "best")]

    def save_and_stop(self, position):
        save(self, position)
        if position.steps_done in (2, 5, 11):
            raise KeyboardInterrupt

    whole, save = run("whole"), checkpointer.Checkpointer.save
    monkeypatch.setattr(checkpointer.Checkpointer, "is_due", lambda *_, **__: True)
    monkeypatch.setattr(checkpointer.Checkpointer, "save", save_and_stop)
    monkeypatch.setattr(epoch, "_BYTES_A_CALL", 1)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            run("parts")
    assert run("parts") == whole
    assert sorted(safetensors.numpy.load(whole[1])) == ["head.bias", "head.weight"]


def test_the_command_line_keeps_the_best_and_runs_averaged_adapters_over_a_base(model, capsys):
    graphc.load(model).save("base")
    options = ["model.yaml", "--on", "cpu", "--weights", "base"]
    judged = ["--monitor", "accuracy", "--mode", "max", "--patience", "1", "--best", "best"]
    assert main(["train", *options, "--epochs", "2", "--out", "last", *judged]) == 0
    assert "best accuracy: " in capsys.readouterr().out
    assert main(["train", *options, "--out", "base"]) == 2
    assert "this command reads it" in capsys.readouterr().err
    rest = ["--weights", "last", "--ema", "--data", "data.npz", "--out", "y.npy"]
    assert main(["run", *options, *rest]) == 0
    p = safetensors.numpy.load_file("base") | safetensors.numpy.load_file("last")
    hidden = X @ p["base.weight"] + p["base.bias"]
    expected = hidden @ p["optimizer/head.weight/ema"] + p["optimizer/head.bias/ema"]
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-6)
    assert not np.allclose(p["head.weight"], p["optimizer/head.weight/ema"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("op: linear_schedule", "op: linear", "optimizer: unknown schedule 'linear'"),
        ("end_value: $rate, ", "", "optimizer: linear_schedule: missing .* 'end_value'"),
        ("{3: 0.5}", "{soon: 0.5}", "optimizer: a boundary"),
        ("base.*, t", "bass.*, t", "optimizer: unknown param 'bass"),
        ("trainable: false", "trainable: no", "optimizer: trainable must be true or false"),
        ("weight_decay: 0", "alpha: 0", "optimizer: unknown key 'alpha'"),
        ("monitor: loss", "monitor: lost", "monitor: unknown value 'lost'"),
        ("save_params: head", "save_params: tail", "save_params: unknown param"),
    ],
)
def test_mistakes_in_a_model_file(old, new, message, model):
    model.write_text(MODEL.replace(old, new))
    with pytest.raises(graphc.Error, match=rf"model.yaml:\d+: {message}"):
        graphc.load(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2, "holdout": 0}, "on a `holdout`"),
        ({"patience": 0}, "patience must be at least 1"),
        ({"monitor": "mean"}, "say whether the best 'mean'"),
        ({"monitor": "x", "mode": "min"}, "only one number"),
        ({"monitor": "loss", "mode": "least"}, "unknown mode"),
        ({"best": "same", "out": "same"}, "a file of their own"),
        ({"save_params": "*.bias", "out": "w"}, "changes 'out.weight', which would not be saved"),
    ],
)
def test_mistakes(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = to_numpy(dict((g := regression()).params))
    with pytest.raises(graphc.Error, match=message):
        train(g, **{"holdout": 0.2} | options)
    np.testing.assert_equal(to_numpy(dict(g.params)), before)


def test_running_statistics_must_be_saved_too(tmp_path):
    g = graphc.Graph()
    loss = nn.batch_norm(g.input("x", ("batch", 3)), name="norm").mean()
    with pytest.raises(graphc.Error, match=r"changes 'norm\.running_"):
        train(g, {"x": X}, minimize=loss, save_params=["*.weight", "*.bias"], out=tmp_path / "w")


def test_a_position_without_weights_counts_its_rows():
    notes = {"position": json.dumps({"step": 2, "totals": [8.0, 4.0]})}
    (position := Position(seed=0, rows=10, batch=4)).resume(notes)
    position.advance(np.array([4.0]), np.array([2.0]))
    assert (position.finish_epoch(), position.losses) == ([2, 1, 4], [2])
