import json
import os
import re
import sys

import numpy as np
import pytest

import graphc
from graphc.processes import mpiexec
from graphc.runtime.ranks import job
from tests.helpers import ROOT, run_python
from tests.processes.helpers import run, run_job, write_script

SLURM = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "1"}


def test_a_process_by_itself_needs_no_mpi():
    script = (
        "import sys, graphc; print(graphc.rank(), graphc.world_size(), 'mpi4py' in sys.modules)"
    )
    assert run_python(script=script).stdout == "0 1 False\n"


def test_tasks_that_do_not_cooperate_need_no_mpi():
    script = (
        "import sys, graphc; x = graphc.Graph().input('x', ());"
        " print(float(graphc.compile(x * 2, on='cpu')(x=2)), 'mpi4py' in sys.modules)"
    )
    assert run([sys.executable, "-c", script], SLURM).stdout == "4.0 False\n"


def test_spawn_takes_a_closure_and_returns_each_ranks_result():
    offset = 10

    def function():
        child = run_python(script="import graphc; print(graphc.world_size())").stdout
        return graphc.world_size(), graphc.array([offset + graphc.rank()], on="cpu"), child

    results = graphc.spawn(function, 2)
    np.testing.assert_equal(results, [(2, [10], "1\n"), (2, [11], "1\n")])
    assert type(results[0][1]) is np.ndarray


def test_launch_runs_a_script_as_python_would(tmp_path):
    (tmp_path / "beside.py").write_text("")
    script = """
        import os, sys, beside, graphc
        from mpi4py import MPI
        assert __name__ == "__main__" and MPI.COMM_WORLD.allreduce(graphc.rank()) == 1
        os.write(1, f"{sys.argv[1:]}\\n".encode())
        MPI.Finalize()
    """
    done = run_job("launch", write_script(tmp_path, script), "-n", "two words")
    assert (done.returncode, done.stdout) == (0, "['-n', 'two words']\n" * 2), done.stderr


def test_a_launcher_that_mpi_does_not_know_is_refused():
    done = run([sys.executable, "-c", "import graphc; graphc.rank()"], SLURM)
    assert done.returncode and "srun has started 2 processes, but mpi4py uses" in done.stderr


def test_the_mpiexec_of_another_mpi_is_refused(tmp_path, monkeypatch):
    (stranger := tmp_path / "mpiexec").write_text("#!/bin/sh\necho another MPI\n")
    os.chmod(stranger, 0o755)
    monkeypatch.setattr(mpiexec, "_candidates", lambda: [str(stranger)])
    with pytest.raises(graphc.Error, match=f"{stranger} belongs to another MPI"):
        graphc.spawn(graphc.rank, 2)


def test_an_mpiexec_under_srun_counts(monkeypatch):
    hydra = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1"}
    monkeypatch.setattr(os, "environ", SLURM | hydra)
    assert job.seat() == (job.HYDRA, 5, 8, 1)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((print, 0), {}, "the number of processes"),
        ((None, 2), {}, "needs a function"),
        ((print, 2), {"timeout": -1}, "the timeout must be a positive number of seconds, not -1"),
        ((lambda g=graphc.Graph(): g, 2), {}, "must be made inside the function"),  # noqa: B008
    ],
)
def test_spawn_refuses_bad_input(arguments, options, message):
    with pytest.raises(graphc.Error, match=message):
        graphc.spawn(*arguments, **options)


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(graphc.Error, match=r"pip install '.\[distributed\]'"):
        graphc.spawn(graphc.rank, 2)


def test_launch_refuses_a_missing_script():
    done = run_job("launch", "absent.py")
    assert done.returncode == 2
    assert done.stderr == "graphc: cannot run absent.py: there is no such file\n"


@pytest.mark.slow
def test_the_manuals_program_runs():
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/processes.md").read_text(), re.S)
    first, second = json.loads(run_python(script=program).stdout)
    assert first == second < 1e-6
