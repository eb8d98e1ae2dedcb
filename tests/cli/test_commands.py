import json
import os
import shutil

import numpy as np
import pytest

import graphc
from graphc.cli.main import main
from graphc.runtime import toolchain
from graphc.runtime.cuda import nvcc
from tests.helpers import EXAMPLES, ROOT, run_python

MNIST, DATA = EXAMPLES / "mnist.yaml", EXAMPLES / "data" / "mnist_5k.npz"
SPLIT = "fully_sharded"
FLOWERS = ROOT / "tests" / "fixtures" / "flowers"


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


def test_files_of_format_1_still_open(graphc_json, tmp_path):
    model, table, weights = (FLOWERS.with_suffix(x) for x in (".yaml", ".csv", ".safetensors"))
    where = "--data", table, "--weights", weights, "--on", "cpu"
    printed = graphc_json("run", model, *where)
    assert printed["guess"][:3] == ["aster", "œillet", "sea holly"]
    assert printed["logits"][0] == pytest.approx([3.142644, -4.1653337, 0.39512402], rel=1e-5)
    graphc_json("run", model, *where, "--batch", 7, "--out", tmp_path / "out.tsv")
    header, *rows = (tmp_path / "out.tsv").read_text("utf-8-sig").replace('"', "").splitlines()
    assert header.split("\t") == ["guess", "logits.aster", "logits.sea holly", "logits.œillet"]
    assert [row.partition("\t")[0] for row in rows] == printed["guess"]
    out = shutil.copy(weights, tmp_path)
    resumed = graphc_json("train", model, "--out", out, "--resume", "--epochs", 11, "--on", "cpu")
    assert resumed["losses"][9] == pytest.approx(0.06434, abs=1e-5)
    assert resumed["losses"][10] < 0.2


def test_fine_tuning_a_wider_model_with_a_log_and_a_plot(graphc_json, tmp_path):
    log, picture, table = tmp_path / "log", tmp_path / "curves.png", FLOWERS.with_suffix(".csv")
    command = ["train", FLOWERS.with_suffix(".yaml"), "--arg", "width=5", "--on", "cpu"]
    command += ["--weights", FLOWERS.with_suffix(".safetensors"), "--epochs", 2, "--log", log]
    assert main(list(map(str, command))) == 2
    result = graphc_json(*command, "--partial", "--holdout", table, "--plot", picture)
    assert json.loads(log.read_text().splitlines()[1])["holdout"] == result["holdout"]
    graphc_json("plot", log, "--out", tmp_path / "again.png")
    assert picture.read_bytes() == (tmp_path / "again.png").read_bytes()


def test_an_onnx_file_serves_as_a_model(graphc_json, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = '<opset_import: ["" : 17]> m (float[N, W] x) => (float[N, W] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "model.ONNX")
    (table := tmp_path / "x.csv").write_text("a,b\n1,2\n3,4\n")
    assert graphc_json("run", model, "--data", table, "--on", "cpu") == {"y": [[-1, -2], [-3, -4]]}
    plan = graphc_json("explain", model, "--size", "W=1000", "--size", "N=50", "--on", "cpu")
    assert plan["peak_bytes"] == pytest.approx(2 * 4 * 50 * 1000, rel=0.01)
    assert graphc.load(model, sizes={"N": "batch", "W": 2})["x"].shape == ("batch", 2)


def test_no_command_overwrites_what_it_reads(capsys, tmp_path):
    model, table = (shutil.copy(FLOWERS.with_suffix(x), tmp_path) for x in (".yaml", ".csv"))
    for command in (["train", "--out", model], ["train", "--log", table]):
        assert main([*command, model]) == 2
    assert main(["run", model, "--data", table, "--out", table]) == 2
    assert capsys.readouterr().err.count("this command reads it") == 3


def test_a_name_cannot_command_the_terminal(capsys, tmp_path):
    (model := tmp_path / "model.yaml").write_text('graphc: 1\nnodes: {y: {op: "\\e[2J"}}')
    assert main(["explain", str(model)]) == 2
    assert "\x1b" not in capsys.readouterr().err


def test_explain(graphc_json, capsys):
    training = graphc_json("explain", MNIST, "--on", "cpu")
    assert "hidden.weight update" in training["kernels"][-1]["nodes"]
    assert "persistent loop" in training["loops"][0]
    assert main(["explain", str(MNIST), "--inference", "--size", "batch=7"]) == 0
    assert "GEMM 7 x 784 x 1024" in capsys.readouterr().out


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


def small_llama():
    sizes = {"layers": 2, "width": 64, "heads": 4, "hidden": 128, "time": 16, "vocabulary": 96}
    return [EXAMPLES / "llama.yaml", *(f"--arg={name}={size}" for name, size in sizes.items())]


def test_explain_for_cards_that_are_not_here(graphc_json):
    def explained(parallel, link):
        flags = "--gpus", 16, "--arch", "sm_80", "--parallel", parallel, "--link", link
        return graphc_json("explain", *small_llama(), *flags)

    whole, split, slow = (explained(*x) for x in [("data", 50), (SPLIT, 50), (SPLIT, 0.01)])
    param_bytes = 4 * (2 * 96 * 64 + 2 * (4 * 64 * 64 + 3 * 64 * 128) + 5 * 64)
    assert len(whole["contexts"]) == 16
    assert whole["contexts"][0]["sent"] == pytest.approx(2 * 15 / 16 * param_bytes, rel=0.01)
    assert split["contexts"][0]["bytes"] < 3 * param_bytes < whole["contexts"][0]["bytes"]
    assert slow["predicted_seconds"] > slow["contexts"][0]["sent"] / 1e7
    assert slow["predicted_seconds"] > split["predicted_seconds"]


@pytest.mark.slow
def test_a_7b_llama_fits_64_cards(graphc_json):
    flags = "--gpus", 64, "--parallel", SPLIT, "--precision", "bfloat16"
    contexts = graphc_json("explain", EXAMPLES / "llama.yaml", *flags)["contexts"]
    assert len(contexts) == 64
    assert all(12 * 6.7e9 / 64 < each["bytes"] < 80e9 for each in contexts)


@pytest.mark.slow
def test_fully_sharded_training_has_the_losses_of_one_context(graphc_json, tmp_path):
    tokens = (7 * np.arange(20)[:, None] + np.arange(17)) % 96
    np.savez(data := tmp_path / "text.npz", tokens=tokens[:, :-1], targets=tokens[:, 1:])
    command = "train", *small_llama(), "--data", data, "--batch", 8, "--epochs", 3, "--on"
    alone = graphc_json(*command, "cpu")["losses"]
    assert graphc_json(*command, "cpu/3", "--parallel", SPLIT)["losses"] == pytest.approx(alone)
    assert alone[-1] < alone[0]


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
    compiler = nvcc.choose("sm_75").path
    toolchain.run(compiler, "-arch=sm_75", "--cubin", emitted["files"][-1], "-o", cubin)
    assert cubin.read_bytes().startswith(b"\x7fELF")


def test_devices(graphc_json):
    cpu, emulator, gpu, *_ = graphc_json("devices")["devices"]
    assert (cpu["usable"], emulator["usable"]) == (True, True)
    assert ("multiprocessors" if gpu["usable"] else "install") in gpu["detail"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "absent.yaml"], "cannot read absent.yaml"),
        (["train", MNIST, "--on", "cuda:99"], "cuda:99 cannot be used"),
        (["run", MNIST, "--data", DATA, "--out", "out.txt"], "must end in .npz"),
        (["run", MNIST, "--data", DATA, "--size", "batch=1"], "only an ONNX file takes sizes"),
        (["explain", MNIST, "--size", "bacth=1"], "did you mean 'batch'"),
        (["explain", MNIST, "--arch", "sm_80"], "the cards of --gpus, which is not given"),
        (["explain", MNIST, "--gpus", "2", "--link", "0"], "--link must be positive"),
        (["emit", MNIST, "--out", "cuda", "--arch", "sm_60"], "sm_75 or later"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(arguments, message):
    done = run_python("-m", "graphc", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
