import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.kernels.sweep import check_products


@pytest.mark.parametrize("seed", range(4))
def test_seeded_products_on_the_emulator(seed):
    check_products(seed, 10, "emulator", 150)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
def test_seeded_products(seed):
    check_products(seed, 20, "cuda:0")


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("seed", range(4))
def test_compute_sanitizer_finds_nothing(seed, tool):
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    sanitizer += ["--report-api-errors=no"]  # cuda-bindings probes for functions that may not exist
    command = [*sanitizer, sys.executable, "-m", "tests.kernels.sweep", str(seed), "12"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[:5000] + done.stderr[-2000:]
