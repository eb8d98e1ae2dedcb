import os
from unittest.mock import Mock

import pytest

import graphc
from graphc.runtime import registry, toolchain
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.machine import Mismatch
from tests.helpers import run_python

COUNT_COMPILERS = """
    import sys
    import graphc
    started = []
    sys.addaudithook(lambda event, what: event == "subprocess.Popen" and started.append(what[1]))
    x = graphc.Graph().input("x", (4, 4))
    print(float(graphc.compile(graphc.sum(x @ x), on=sys.argv[1])(x=[[1] * 4] * 4)))
    print(sum(str(command[0]).endswith(("nvcc", "++")) for command in started))
"""


def test_a_warm_cache_starts_no_compiler_and_the_exit_is_silent(cuda_device, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    cold, warm = (run_python(cuda_device, script=COUNT_COMPILERS) for _ in range(2))
    assert (cold.returncode, cold.stderr, warm.returncode, warm.stderr) == (0, "", 0, "")
    assert cold.stdout.split()[0] == "64.0"
    assert int(cold.stdout.split()[1]) > 1
    assert warm.stdout.split() == ["64.0", "0"]


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setattr(toolchain.shutil, "which", lambda name: None)
    with pytest.raises(graphc.Error, match=r"install g\+\+"):
        graphc.compile(graphc.Graph().ones(2), on="emulator")()


def test_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(graphc.Error, match="cuda:99 cannot be used"):
        graphc.compile(graphc.Graph().ones(2), on="cuda:99")
    with pytest.raises(graphc.Error, match="did you mean 'cuda:0'"):
        graphc.contexts("cdua:0")


def test_a_card_that_cannot_be_used_gets_a_warning(monkeypatch):
    monkeypatch.setattr(registry, "_open", {})
    monkeypatch.setattr(registry, "has_card", lambda: True)
    monkeypatch.setattr(driver, "load", Mock(side_effect=Mismatch("PyCUDA is not installed")))
    with pytest.warns(RuntimeWarning, match="on the CPU.*PyCUDA is not installed.*graphc install"):
        assert graphc.contexts()[0].name == "cpu"


def test_the_cpu_needs_no_compiler_and_no_gpu_library():
    script = """
        import sys, graphc
        print(float(graphc.compile(graphc.exp(graphc.Graph().input("x", ())), on="cpu")(x=0)))
        print(sorted({"pycuda", "cuda", "jinja2", "scipy"} & sys.modules.keys()))
    """
    assert run_python(script=script, env=os.environ | {"PATH": ""}).stdout == "1.0\n[]\n"
