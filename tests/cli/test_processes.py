import json
import sys

import pytest

import graphc
from graphc.training.metrics import read_log
from tests.helpers import ROOT, run_python

pytest.importorskip("mpi4py")
FLOWERS = ROOT / "tests" / "fixtures" / "flowers.yaml"


def launch(*options):
    command = ["graphc", "train", FLOWERS, "--parallel", "data", "--json", *options]
    return run_python("-m", "graphc", "launch", "-n", 2, "--timeout", 90, *command)


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_two_processes_resume_and_train_as_one_does(on, tmp_path):
    out, log = tmp_path / "weights", tmp_path / "log"
    options = {"batch": 17, "on": on, "progress": False}  # the last batch has one row
    expected = graphc.train(alone := graphc.load(FLOWERS), epochs=3, **options)
    graphc.train(graphc.load(FLOWERS), epochs=1, out=out, **options)
    done = launch("--on", on, "--batch", 17, "--epochs", 3, "--out", out, "--resume", "--log", log)
    assert (done.returncode, done.stderr.count("epoch 3/3")) == (0, 1), done.stderr
    result = json.loads(done.stdout)
    for key in ("losses", "holdout"):
        assert result[key] == pytest.approx(expected[key], rel=1e-5)
    assert [record["loss"] for record in read_log(log)] == result["losses"]
    (saved := graphc.load(FLOWERS)).restore(out)
    for name, weights in alone.params.items():
        assert saved.params[name].numpy() == pytest.approx(weights.numpy(), abs=1e-5)


@pytest.mark.slow
def test_ranks_with_other_data_are_refused():
    script = f"""if True:
        import graphc
        g = graphc.load({str(FLOWERS)!r})
        graphc.train(g, holdout=0.25 * (1 + graphc.rank()), on="cpu", parallel="data")
    """
    done = run_python("-m", "graphc", "launch", "-n", 2, sys.executable, "-c", script)
    assert done.returncode != 0
    assert "rank 1 has 12 rows, batch 4, 10 epochs and seed 3, but rank 0 has 18" in done.stderr
