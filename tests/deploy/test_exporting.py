"""`Program.export` and `graphc export` themselves, with the real nvcc."""

import re
import subprocess

import numpy as np
import pytest

import graphc
from graphc.cli.main import main
from tests.deploy.calling import Export
from tests.deploy.test_running import assert_same_bits, network
from tests.helpers import ROOT, normal

_FLOWERS, _WEIGHTS = (str(ROOT / f"tests/fixtures/flowers.{x}") for x in ("yaml", "safetensors"))


def test_a_library_needs_libc_alone_and_shows_only_its_interface(tmp_path):
    logits = network(graphc.Graph(), 2)
    program = graphc.compile(
        graphc.while_loop(lambda x: x.sum() > 1, graphc.tanh, logits), on="cpu"
    )
    paths = program.export(tmp_path, name="net", arch=["sm_75", "sm_90a"])
    assert [x.name for x in paths] == ["libnet.so", "net.h", "main.c", "net.safetensors"]
    assert set(tmp_path.iterdir()) == set(paths)
    dynamic = subprocess.check_output(["readelf", "-dW", "--dyn-syms", paths[0]], text=True)
    needed = re.findall(r"NEEDED.*\[(.*?)[.-]", dynamic)
    assert "libc" in needed and set(needed) <= {"libc", "libdl", "ld"}
    defined = re.findall(r"GLOBAL +DEFAULT +\d+ (\w+)", dynamic)
    assert set(defined) == set(re.findall(r"(net_\w+)\(", paths[1].read_text()))
    assert Export(tmp_path, "net").output_shapes() == [(2, 5)]


@pytest.mark.parametrize(
    ("compiling", "exporting", "message"),
    [
        ({}, {}, "nothing gives the size 'batch'"),
        ({"dynamic": True}, {}, "nothing gives the size 'batch'"),
        ({"dynamic": True}, {"batch": 0}, "the bound of 'batch' must be at least 1"),
        ({"dynamic": {"batch": 4}}, {"batch": 5}, "dynamic= bounds it by 4"),
        ({}, {"batch": 1, "btach": 2}, "unknown size 'btach'"),
        ({}, {"batch": 1, "name": "../a"}, "cannot name an export"),
        ({}, {"batch": 1, "name": "a\n"}, "cannot name an export"),
        ({}, {"batch": 1, "arch": "sm_60"}, "unknown architecture 'sm_60'"),
        ({}, {"batch": 1, "arch": "sm_80/x"}, "number of multiprocessors"),
        ({}, {"batch": 1, "arch": []}, "arch takes a name"),
        ({}, {"batch": 1, "arch": 90}, "arch takes a name"),
        ({"on": "cpu/2"}, {"batch": 1}, "only a program on one context"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, compiling, exporting, message):
    program = graphc.compile(network(graphc.Graph()), **{"on": "cpu", **compiling})
    with pytest.raises(graphc.Error, match=re.escape(message)):
        program.export(tmp_path, **exporting)
    assert not list(tmp_path.iterdir())


def test_the_command_exports_a_model_file(driver, tmp_path, capsys):
    command = ["export", _FLOWERS, "--out", str(tmp_path), "--arch", "sm_90a"]
    assert main([*command, "--weights", _WEIGHTS]) == 2
    assert "--dynamic batch=N bounds it" in capsys.readouterr().err
    assert main([*command, "--weights", _WEIGHTS, "--dynamic", "batch=8", "--name", "f"]) == 0
    assert "standardized or had categories" in capsys.readouterr().err
    (g := graphc.load(_FLOWERS)).restore(_WEIGHTS)
    program = graphc.compile(g.outputs, dynamic={"batch": 8}, on="emulator")
    feed = {name: normal(3, *g.inputs[name].shape[1:]) for name in program.input_names}
    instance = Export(tmp_path, "f").open()
    assert_same_bits(instance(feed, batch=3), program(feed))
    instance.close()

    own = ["--weights", str(tmp_path / "f.safetensors"), "--name", "f", "--size", "batch=2"]
    assert main([*command, *own]) == 2
    assert "this command reads it" in capsys.readouterr().err
    assert main([*command, "--training", "--size", "batch=2"]) == 0
    assert any(name.startswith("optimizer/") for name in Export(tmp_path, "model").params)


def test_a_pytorch_module(exported):
    torch = pytest.importorskip("torch")
    module, x = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.GELU()), torch.ones(2, 4)
    program = graphc.compile(graphc.from_torch(module, (x,)).outputs, on="emulator")
    (actual,) = exported(program).open()({"input": x.numpy()})
    np.testing.assert_allclose(actual, module(x).detach(), atol=1e-6)
