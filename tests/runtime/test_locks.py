import subprocess
import sys
from contextlib import contextmanager

import pytest

import graphc
from graphc.runtime.cuda.locks import CardLock, claim_first
from tests.helpers import run_python


@pytest.fixture(autouse=True)
def private_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHC_LOCK_DIR", str(tmp_path / "locks"))


@contextmanager
def holding(statement):
    """Another process, which runs the statement and then waits to be killed."""
    script = (
        f"import graphc; from graphc.runtime.cuda.locks import *; {statement}; print(); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", script], **pipes) as process:
        assert process.stdout.readline()
        yield process
        process.kill()


def cards():
    return {number: CardLock(f"GPU-{number}") for number in range(2)}


def test_the_first_free_card_is_taken_and_a_killed_holder_frees_its_own():
    ours = cards()
    with holding("kept = CardLock('GPU-0'); kept.try_acquire()") as process:
        assert claim_first(ours) == claim_first(ours) == 1
        with pytest.raises(graphc.Error, match=f"cuda:0 is held by .*process {process.pid}"):
            claim_first(cards())
    assert ours[0].holder() is None
    assert claim_first(cards()) == 0


def test_a_lock_goes_with_its_last_user():
    lock = CardLock("GPU-0")
    assert lock.try_acquire()
    lock.add_user("a"), lock.add_user("b"), lock.remove_user("a")
    assert not CardLock("GPU-0").try_acquire()
    lock.remove_user("b")
    assert CardLock("GPU-0").try_acquire()


def test_other_users_can_take_the_lock(tmp_path):
    CardLock("GPU-0").try_acquire()
    paths = tmp_path / "locks", tmp_path / "locks" / "GPU-0.lock"
    assert [path.stat().st_mode & 0o7777 for path in paths] == [0o777, 0o666]


def test_an_unusable_folder_is_named(tmp_path):
    (tmp_path / "locks").write_text("")
    with pytest.raises(graphc.Error, match="GRAPHC_LOCK_DIR"):
        CardLock("GPU-0").try_acquire()


@pytest.mark.gpu
def test_cuda_free():
    every = ["cuda:free"] * len(graphc.contexts("cuda:all"))
    with holding(f"graphc.contexts({every})") as process:
        assert f"process {process.pid}" in run_python("-m", "graphc", "devices").stdout
        with pytest.raises(graphc.Error, match=f"(?s)no GPU is free.*process {process.pid}"):
            graphc.contexts("cuda:free")
    attempt = f"import graphc; graphc.contexts({every})"
    with graphc.contexts("cuda:free")[0] as context:
        graphc.compile(graphc.Graph().ones(3), on=context).close()
        assert "no GPU is free" in run_python(script=attempt).stderr
    assert run_python(script=attempt).returncode == 0
