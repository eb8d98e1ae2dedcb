import numpy as np
import pytest
import safetensors.numpy

from graphc.cli.main import main

MODEL = """
graphc: 1
inputs: {x: {shape: [batch, 2]}}
nodes:
  y: {op: dense, in: [x], units: 1}
  loss: {op: mean, in: [y]}
outputs: [y]
train: {minimize: loss}
"""
WEIGHTS = {"y.weight": np.ones((2, 1), "float32"), "y.bias": np.ones(1, "float32")}


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    """A function that gives the status, and what was said on standard error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.yaml").write_text(MODEL)
    np.save("x.npy", np.ones((3, 2)))

    def command(name, *options, weights=None):
        if weights is not None:
            safetensors.numpy.save_file(weights, "w")
            options += ("--weights", "w")
        status = main([name, "model.yaml", "--data", "x.npy", "--on", "cpu", *options])
        return status, capsys.readouterr().err

    return command


def test_running_untrained_params_gives_a_warning(command, tmp_path):
    status, said = command("run")
    assert (status, said.count("\n"), "untrained" in said, "--weights" in said) == (
        0,
        1,
        True,
        True,
    )
    assert command("run", weights=WEIGHTS) == (0, "")
    (tmp_path / "model.yaml").write_text(MODEL.replace("dense, in: [x], units: 1", "exp, in: [x]"))
    assert command("run") == (0, "")


@pytest.mark.parametrize("name", ["run", "train"])
def test_partial_says_once_what_it_left(command, name):
    status, said = command(name, "--partial", weights={"other": WEIGHTS["y.bias"]})
    assert (status, said.count("nothing in w matches"), "not loaded" in said) == (0, 1, False)
    status, said = command(name, "--partial", weights={"y.bias": WEIGHTS["y.bias"]})
    assert (status, said.splitlines()[0]) == (0, "not loaded from w: 'y.weight'")


def test_narrowing_is_asked_for_with_cast(command):
    doubles = {name: x.astype("float64") for name, x in WEIGHTS.items()}
    status, said = command("run", weights=doubles)
    assert (status, "--cast" in said) == (2, True)
    assert command("run", "--cast", "--out", "y.npy", weights=doubles) == (0, "")
    assert np.load("y.npy").tolist() == [[3]] * 3


def test_the_log_does_not_replace_the_weights(command):
    status, said = command("train", "--log", "w", weights=WEIGHTS)
    assert (status, "this command reads it" in said) == (2, True)
