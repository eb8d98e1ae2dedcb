import json
import os

import numpy as np
import pytest

from graphc.cli.main import main
from graphc.runtime import toolchain
from tests.helpers import EXAMPLES, run_python

MNIST, DATA = EXAMPLES / "mnist.yaml", EXAMPLES / "data" / "mnist_5k.npz"


@pytest.fixture
def graphc_json(capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_train_then_run(graphc_json, tmp_path):
    weights, out, few = tmp_path / "w.safetensors", tmp_path / "out.npz", tmp_path / "few.npy"
    assert (
        graphc_json("train", MNIST, "--epochs", 1, "--out", weights, "--on", "cpu")["epochs"] == 1
    )
    graphc_json("run", MNIST, "--data", DATA, "--weights", weights, "--out", out, "--on", "cpu")
    logits = np.load(out)["logits"]
    assert (logits.argmax(1) == np.load(DATA)["digit"]).mean() > 0.85
    np.save(few, np.load(DATA)["image"][:3])
    printed = graphc_json("run", MNIST, "--data", few, "--weights", weights, "--on", "emulator")
    np.testing.assert_allclose(printed["logits"], logits[:3], atol=1e-4)


def test_explain(graphc_json, capsys):
    training = graphc_json("explain", MNIST, "--on", "cpu")
    assert "hidden.weight update" in training["kernels"][-1]["nodes"]
    assert "persistent loop" in training["loops"][0]
    assert main(["explain", str(MNIST), "--inference", "--size", "batch=7"]) == 0
    assert "product 7 x 784 x 1024" in capsys.readouterr().out


def test_output_survives_an_ascii_locale():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = run_python("-m", "graphc", "explain", MNIST, "--on", "cpu", env=environment)
    assert (done.returncode, r"\xb5s" in done.stdout) == (0, True)


def test_several_contexts(graphc_json, capsys):
    where = "--on", "cpu/3", "--parallel", "data"
    spread, alone = (
        graphc_json("train", MNIST, "--epochs", 1, *x) for x in (where, ("--on", "cpu"))
    )
    assert spread["losses"] == pytest.approx(alone["losses"], rel=1e-3)
    plan = graphc_json("explain", MNIST, *where)
    names = {context["name"] for context in plan["contexts"]}
    assert {each["to"] for each in plan["transfers"]} == names == {*spread["context"].split(",")}
    assert plan["predicted_seconds"] > 0


def test_a_model_file_pins_nodes(graphc_json, tmp_path):
    (model := tmp_path / "model.yaml").write_text(
        "graphc: 1\ninputs: {x: {shape: [4]}}\noutputs: [b]\nnodes:\n"
        "  a: {op: exp, in: [x], context: left}\n  b: {op: sin, in: [a], context: right}\n"
    )
    plan = graphc_json("explain", model, "--on", "right=cpu,left=emulator")
    assert [kernel["context"] for kernel in plan["kernels"]] == ["emulator", "cpu"]


def test_what_emit_writes_compiles_as_it_stands(graphc_json, tmp_path):
    emitted = graphc_json("emit", MNIST, "--out", tmp_path / "cuda", "--arch", "sm_75")
    assert len(emitted["files"]) > 3
    cubin = tmp_path / "kernel.cubin"
    toolchain.run(toolchain.nvcc(), "-arch=sm_75", "--cubin", emitted["files"][-1], "-o", cubin)
    assert cubin.read_bytes().startswith(b"\x7fELF")


def test_devices(graphc_json):
    cpu, emulator, gpu, *_ = graphc_json("devices")["devices"]
    assert (cpu["usable"], emulator["usable"]) == (True, True)
    assert "multiprocessors" in gpu["detail"] if gpu["usable"] else "install" in gpu["detail"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "absent.yaml"], "cannot read absent.yaml"),
        (["train", MNIST, "--on", "cuda:99"], "cuda:99 cannot be used"),
        (["run", MNIST, "--data", DATA, "--out", "out.txt"], "must end in .npz"),
        (["explain", MNIST, "--size", "bacth=1"], "did you mean 'batch'"),
        (["emit", MNIST, "--out", "cuda", "--arch", "sm_60"], "sm_75 or later"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(arguments, message):
    done = run_python("-m", "graphc", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
