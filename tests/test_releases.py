"""What was written for a release, or by it, still works. Each comes from git's history."""

import io
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.helpers import ROOT, run_python

RELEASES = ["544a54e"]
pytestmark = pytest.mark.slow

# Three steps from the checkpoint that is named first, if it exists, with every kind of state.
TRAINING = """
    import os, sys
    import numpy as np
    import graphc
    from graphc import nn, optim

    start, end, optimizer = sys.argv[1:]
    g = graphc.Graph()
    rows = nn.embedding(g.input("ids", ("batch",), "int32"), 50, 8)
    loss = graphc.mean((nn.dense(nn.dropout(nn.batch_norm(nn.dense(rows, 6)), 0.3), 1) - 1) ** 2)
    step = graphc.compile(loss, updates=eval(optimizer).minimize(loss), on="cpu")
    if os.path.exists(start):
        g.restore(start)
    for first in range(3):
        step(ids=np.arange(first, 40, 3))
    g.save(end)
    print(graphc.__file__)
"""


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    """A folder with its files. Python imports the release's graphc when it starts there."""
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no history back to {request.param}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "release", filter="data")
    return tmp_path / "release"


def output_of(*arguments, **options):
    done = run_python(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_same_tensors(ours, theirs):
    ours, theirs = load_file(ours), load_file(theirs)
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, 1e-4, 1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize("tests", ["test_docs.py::test_the_code_runs", "test_examples.py"])
def test_its_manual_and_examples_run_unchanged(tests, release):
    shutil.rmtree(release / "graphc")
    arguments = "-m", "pytest", "-q", "--noconftest", "-m", "not gpu", f"tests/{tests}"
    assert " passed" in output_of(*arguments, cwd=release)


@pytest.mark.parametrize(
    "optimizer",
    ["optim.SGD(0.1, momentum=0.9)", "optim.Adagrad(0.1, eps=1e-3)", "optim.AdamW(0.01, eps=1e-3)"],
)
def test_training_goes_on_from_its_checkpoint_as_it_did(optimizer, release, tmp_path):
    start, theirs, ours = (tmp_path / name for name in ("start", "theirs", "ours"))
    for end, folder in ((start, release), (theirs, release), (ours, ROOT)):
        imported = output_of(start, end, optimizer, script=TRAINING, cwd=folder)
        assert imported.startswith(str(folder))
    assert_same_tensors(ours, theirs)


def test_its_trainers_run_resumes(release, tmp_path):
    def train(epochs, out, folder):
        flags = "--on", "cpu", "--epochs", epochs, "--resume", "--out", out
        output_of(
            "-m", "graphc", "train", release / "tests/fixtures/flowers.yaml", *flags, cwd=folder
        )

    train(2, theirs := tmp_path / "theirs", release)
    train(4, ours := shutil.copy(theirs, tmp_path / "ours"), ROOT)
    train(4, theirs, release)
    assert_same_tensors(ours, theirs)
