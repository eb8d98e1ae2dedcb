"""The status line of a long wait."""

import io
import sys
import time

import pytest

import graphc
from graphc.model import checkpoint, plans
from graphc.runtime import emulator, progress
from graphc.training.display import Display

ERASE = "\r\x1b[K"


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def wait_for(self, text):
        deadline = time.monotonic() + 60
        while text not in self.getvalue():
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.002)


@pytest.fixture
def stderr_as(monkeypatch):
    """A function, since pytest replaces standard error again after the fixtures."""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_A_FRAME", 0.001)
    return lambda stream: monkeypatch.setattr(sys, "stderr", stream) or stream


@progress.shown_as("resting")
def rest():
    time.sleep(0.05)


def test_a_first_call_and_a_save_say_what_they_do_and_leave_no_text(
    stderr_as, monkeypatch, tmp_path
):
    def hold(owner, name, activity):
        real = getattr(owner, name)

        def held(*arguments, **options):
            terminal.wait_for(f"graphc: {activity}... ")
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, held)

    terminal, g = stderr_as(Terminal()), graphc.Graph()
    hold(plans, "make_plan", "planning")
    hold(emulator, "_build", "compiling")
    hold(checkpoint, "save", "saving")
    program = graphc.compile(g.param("w", shape=(2,)) + 1, on="emulator")
    assert program().tolist() == [1, 1]
    g.save(tmp_path / "w.safetensors")
    assert (written := terminal.getvalue()).endswith(ERASE)
    program()
    time.sleep(0.02)
    assert terminal.getvalue() == written


@pytest.mark.parametrize("failure", [KeyboardInterrupt, graphc.Error])
def test_the_line_is_gone_before_a_failure_is_reported(failure, stderr_as):
    @progress.shown_as("compiling")
    def fail():
        progress.report("compiled 1 of 2 kernels")
        terminal.wait_for("compiled 1 of 2 kernels")
        raise failure

    terminal = stderr_as(Terminal())
    with pytest.raises(failure):
        fail()
    assert terminal.getvalue().endswith(ERASE)


def test_a_short_wait_shows_nothing(stderr_as, monkeypatch):
    terminal = stderr_as(Terminal())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    rest()
    assert not terminal.getvalue()


def test_a_log_file_gets_nothing(stderr_as):
    log = stderr_as(io.StringIO())
    rest()
    assert not log.getvalue()


def test_training_without_progress_stays_quiet(stderr_as):
    terminal = stderr_as(Terminal())
    with Display(is_shown=False):
        rest()
    assert not terminal.getvalue()
    progress.shown_as("waiting")(terminal.wait_for)("waiting")
