"""However a rank fails, the job ends, names it, and leaves no process behind."""

import os
import re
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

import graphc
from tests.processes.helpers import run_job, write_script

SCRIPT = """
    import os, signal, sys, time
    import graphc

    mishap, on = sys.argv[1:]
    x = graphc.Graph().input("x", ("batch",))
    total = graphc.compile(graphc.sum(x), on=on, parallel="data")
    float(total(x=[1.0]))
    if graphc.rank() == 1:
        exec(mishap)
    float(total(x=[1.0]))
    time.sleep(1000)
"""
FREEZE = "os.kill(os.getpid(), signal.SIGSTOP) or time.sleep(1000)"  # Open MPI wakes it to end it
# It comes to the meeting before the call, and so the other rank is left waiting in an exchange.
FREEZE_IN_CALL = f"graphc.model.call.LoadedPlan.run = lambda *_: {FREEZE}"
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_process_is_left(monkeypatch):
    monkeypatch.setenv("TEST_JOB", mark := uuid.uuid4().hex)
    yield
    deadline = time.monotonic() + 20
    while (left := list(processes_with(mark))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        os.kill(process, signal.SIGKILL)
    assert not left


def processes_with(mark):
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if mark.encode() in path.read_bytes():
                yield int(path.parent.name)


def verdicts(done):
    assert done.returncode != 0
    return re.findall(r"^graphc: (.*)", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("way", "mishap", "verdict"),
    [
        ("mpiexec", "1 / 0", "rank 1 raised ZeroDivisionError: division by zero"),
        ("launch", "sys.exit(3)", "rank 1 exited with status 3"),
        ("mpiexec", "sys.exit()", r"rank 1 has exited, but rank 0 calls .* at .*script.py:11"),
        ("mpiexec", "os.kill(os.getpid(), signal.SIGKILL)", "rank 1 was killed"),
        pytest.param("launch", "os._exit(0)", "rank 1 was killed", marks=SLOW),
    ],
)
@pytest.mark.slow
def test_a_rank_that_ends_is_named(way, mishap, verdict, tmp_path):
    (said,) = verdicts(run_job(way, write_script(tmp_path, SCRIPT), mishap, "cpu"))
    assert re.match(verdict, said)


@pytest.mark.parametrize(
    ("mishap", "on", "timeout", "verdict"),
    [
        ("time.sleep(1000)", "cpu", 5, r"rank 1 has not arrived, and is at <string>:1\. Rank 0"),
        pytest.param(FREEZE, "cpu", 5, "rank 1 does not respond. Rank 0 calls", marks=SLOW),
        pytest.param(FREEZE_IN_CALL, "cpu", 5, "rank 1 does not .* exchanges", marks=SLOW),
        pytest.param(FREEZE_IN_CALL, "cuda:0", 15, "rank 1 does not", marks=pytest.mark.gpu),
    ],
    ids=["asleep", "frozen", "frozen in a call", "frozen in a call on a GPU"],
)
@pytest.mark.slow
def test_a_rank_that_never_comes_is_named(mishap, on, timeout, verdict, tmp_path):
    done = run_job("launch", write_script(tmp_path, SCRIPT), mishap, on, timeout=timeout)
    (said,) = verdicts(done)
    assert re.match(verdict, said) and f"waited for {timeout} s" in said


def test_a_rank_may_fail_before_it_has_joined(tmp_path):
    script = """
        import graphc
        assert graphc.runtime.ranks.job.seat().rank == 0, "no data"
        graphc.rank()
    """
    said = verdicts(run_job("mpiexec", write_script(tmp_path, script)))
    assert said == ["rank 1 raised AssertionError: no data"]


@SLOW
def test_a_rank_that_never_joins_ends_the_job(tmp_path):
    script = """
        import time, graphc
        time.sleep(1000) if graphc.runtime.ranks.job.seat().rank else graphc.rank()
    """
    said = verdicts(run_job("mpiexec", write_script(tmp_path, script), timeout=2))
    assert said == ["rank 0 has waited 2 s for the others to start (GRAPHC_TIMEOUT)"]


@pytest.mark.parametrize(
    ("mishap", "verdict"),
    [
        (lambda: {}["key"], "rank 1 raised KeyError: 'key'"),
        pytest.param(lambda: signal.raise_signal(signal.SIGKILL), "rank 1 ", marks=SLOW),
        pytest.param(sys.exit, "rank 1 exited before its function had returned", marks=SLOW),
    ],
)
def test_spawn_raises_for_the_rank_that_failed(mishap, verdict):
    with pytest.raises(graphc.Error, match=f"^{verdict}"):
        graphc.spawn(lambda: graphc.rank() and mishap(), 2)


@SLOW
@pytest.mark.parametrize("way", ["launch", "spawn"])
def test_the_ranks_die_with_whatever_started_them(way, tmp_path):
    body = "print(graphc.rank(), flush=True) or time.sleep(1000)"
    body = body if way == "launch" else f"graphc.spawn(lambda: {body}, 2)"
    script = write_script(tmp_path, f"import time, graphc; {body}")
    starter = ["-m", "graphc", "launch", "-n", "2"] if way == "launch" else []
    with subprocess.Popen([sys.executable, *starter, script], stdout=subprocess.PIPE) as job:
        assert job.stdout.readline()
        job.kill()
