"""Which of several nvccs is taken."""

import os

import pytest

from graphc.runtime.cuda import nvcc
from graphc.runtime.cuda.machine import Mismatch, Release

SCRIPT = """#!/bin/sh
case $1 in
  --version) echo "Cuda compilation tools, release {release}, V{release}.1" ;;
  --list-gpu-code) echo {codes} ;;
  *) {compiling} ;;
esac
"""


@pytest.fixture
def having(tmp_path, monkeypatch):
    """Puts nvccs of these releases on the PATH, in order. One that ends in ! refuses the g++."""
    monkeypatch.setattr(nvcc, "_TOOLKITS", tmp_path)
    monkeypatch.setattr(nvcc, "own_folders", list)
    monkeypatch.setattr(nvcc.importlib.util, "find_spec", lambda name: None)
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)

    def install(*releases):
        for each in releases:
            release, is_broken = each.rstrip("!"), each.endswith("!")
            codes = "sm_75 sm_86 sm_90" + " sm_120" * (release >= "12.8")
            compiling = "echo error: unsupported GNU version; exit 1" if is_broken else "touch $5"
            (file := tmp_path / each / "nvcc").parent.mkdir()
            file.write_text(SCRIPT.format(release=release, codes=codes, compiling=compiling))
            file.chmod(0o755)
        monkeypatch.setattr(os, "get_exec_path", lambda *_: [str(tmp_path / x) for x in releases])

    nvcc.choose.cache_clear()
    yield install
    nvcc.choose.cache_clear()


@pytest.mark.parametrize(
    ("releases", "arch", "driver", "expected"),
    [
        (["12.4", "13.0"], "sm_86", (13, 0), "12.4"),  # the first, since it suits
        (["13.0", "12.9"], "sm_86", (12, 4), "12.9"),  # the driver's major release
        (["13.2"], "sm_86", (13, 0), "13.2"),  # and any minor one
        (["12.4", "13.0"], "sm_120", (13, 0), "13.0"),
        (["12.4", "12.9"], "sm_90a", (12, 4), "12.9"),
        (["11.8", "12.4"], "sm_86", (12, 4), "12.4"),
        (["12.4!", "12.9"], "sm_86", (12, 4), "12.9"),
    ],
)
def test_one_that_suits_the_card_and_the_driver_is_taken(releases, arch, driver, expected, having):
    having(*releases)
    chosen = nvcc.choose(arch, Release(*driver))
    assert (str(chosen.release), nvcc.slowness(chosen, arch)) == (expected, None)


def test_one_that_is_only_slow_is_used_and_has_a_remedy(having):
    having("12.4", "13.0")
    slow = nvcc.slowness(nvcc.choose("sm_90a", Release(12, 4)), "sm_90a")
    assert slow.problem.startswith("nvcc 12.4 at ")
    assert slow.remedy.endswith("graphc install`")


def test_if_none_suits_the_error_says_why_of_each(having):
    having("11.8", "12.4", "12.8!", "13.0")
    reasons = "11.8 .* older than 12.0; .*12.4 .* not know sm_120; .*13.0 .* too new for a driver"
    with pytest.raises(
        Mismatch, match=f"{reasons} of CUDA 12.8; .*unsupported GNU.*graphc install"
    ):
        nvcc.choose("sm_120", Release(12, 8), is_thorough=True)


def test_none_at_all(having):
    having()
    with pytest.raises(Mismatch, match="nvcc, the CUDA compiler, is not installed"):
        nvcc.choose("sm_86")
