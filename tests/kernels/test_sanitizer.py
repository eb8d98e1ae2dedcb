"""A sample of each kernel family, under NVIDIA's compute-sanitizer."""

import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
    pytest.mark.parametrize("tool", ["memcheck", "racecheck"]),
]
# A file of tests, and which of them to run.
SAMPLES = {
    "maps": ("kernels/test_families.py", "(tail or transposing) and bfloat16"),
    "reductions": (
        "kernels/test_families.py",
        "chains and (1027 or 40001 or 30011 or 777) or 100003",
    ),
    "mixed orders": ("kernels/test_mixed_order.py", "one_pass and (777 or 1030)"),
    "rows": ("optim/test_sparse.py", "13000 or (lazy_optimizer and adamw)"),
    "convolutions": (
        "kernels/test_convolutions.py",
        "every_engine and float16 and (padded or strided and TMA) and not TALL",
    ),
    "attention": ("kernels/test_attention.py", "ragged and (bfloat16 or float32)"),
    "loops": ("ops/test_scan.py", "values_and_gradients and cell and not replayed"),
    "row loops": ("schedule/test_row_loops.py", "values_and_gradients and backwards and True"),
    "rotated loops": ("schedule/test_loops.py", "rotated and True and float16"),
    "sorts": ("kernels/test_sorts.py", "each_length or (radix_passes and float32) or 4099-50-awk"),
    "depthwise": ("kernels/test_convolutions.py", "any_share_of_a_thread"),
    "tall products": ("kernels/test_products.py", "a_tall_product"),
    "skinny products": ("kernels/test_skinny.py", "wraps or 5-32 or (gate and 7) or 4-64-float16"),
    "split keys": ("kernels/test_split_kv.py", "own_length and bfloat16"),
    "dropout": (
        "kernels/test_attention.py",
        "(dropout_draws and 96 or of_a_bias) and bfloat16 and WGMMA",
    ),
}


def run_sanitized(tool, *arguments):
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    sanitizer += ["--report-api-errors=no"]  # cuda-bindings probes for functions that may not exist
    command = [*sanitizer, sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[:5000] + done.stderr[-2000:]


@pytest.mark.parametrize("seed", range(4))
def test_products(seed, tool):
    run_sanitized(tool, "tests.kernels.sweep", seed, 12)


@pytest.mark.parametrize("family", SAMPLES)
def test_other_families(family, tool):
    file, chosen = SAMPLES[family]
    run_sanitized(tool, "pytest", "-q", "--require-gpu", "-m", "gpu", "-k", chosen, f"tests/{file}")
