import json
import resource
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
import safetensors.numpy

import graphc
from graphc import optim
from graphc.files import claiming, replacing
from graphc.model import checkpoint
from graphc.training import checkpointer, epoch, interrupts, trainer
from graphc.training.metrics import read_log
from graphc.training.plot import plot_logs
from tests.helpers import ROOT, run_python, to_numpy
from tests.training.test_train import DATA, X, regression, train

FLOWERS = ROOT / "tests" / "fixtures" / "flowers.yaml"


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "SECONDS_BETWEEN_SAVES", 0)
    return tmp_path / "weights"


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A shell's background jobs ignore it, and so would their children."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def position(path):
    notes = checkpoint.read_notes(path)
    return len(notes["losses"].split()), json.loads(notes["position"])["step"]


def test_a_resumed_run_ends_with_the_same_file(out, tmp_path):
    expected = train(regression(), epochs=4, out=tmp_path / "whole")
    train(regression(), epochs=2, out=out, resume=True)
    assert train(regression(), epochs=4, out=out, resume=True)["losses"] == expected["losses"]
    assert out.read_bytes() == (tmp_path / "whole").read_bytes()


def test_ctrl_c_within_an_epoch_saves_the_steps_so_far(device, out, tmp_path, monkeypatch):
    options, calls = {"epochs": 2, "batch": 5, "on": device}, []
    train(regression(), out=tmp_path / "whole", **options)

    def launch(*arguments):
        calls.append(signal.raise_signal(signal.SIGINT) if len(calls) == 6 else None)
        return epoch.launch(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(epoch, "_BYTES_A_CALL", 2 * 5 * 16)  # two steps to a call
        patch.setattr(trainer, "launch", launch)
        train(regression(), out=out, **options)
    assert position(out) == (1, 4)
    train(regression(), out=out, resume=True, **options)
    assert out.read_bytes() == (tmp_path / "whole").read_bytes()


@pytest.mark.parametrize(("echo_seconds", "is_put_off"), [(60, True), (0, False)])
def test_a_second_signal_acts_at_once_unless_it_is_an_echo(echo_seconds, is_put_off, monkeypatch):
    monkeypatch.setattr(interrupts, "ECHO_SECONDS", echo_seconds)
    has_finished = False
    with pytest.raises(KeyboardInterrupt), interrupts.deferred(True):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        has_finished = True
    assert has_finished == is_put_off


def test_a_long_epoch_is_saved_on_the_way(out, monkeypatch):
    saves, save = [], checkpoint.save
    expected = train(regression())["losses"]
    monkeypatch.setattr(checkpointer, "SECONDS_WITHOUT_A_SAVE", 0)
    monkeypatch.setattr(epoch, "_BYTES_A_CALL", 1)
    monkeypatch.setattr(checkpoint, "save", lambda *x: (save(*x), saves.append(position(out))))
    assert train(regression(), out=out)["losses"] == expected
    assert saves == [(0, 1), (0, 2), (0, 3), (1, 0)]


@pytest.mark.slow
def test_any_signal_at_any_moment(out, tmp_path):
    command = ["-m", "graphc", "train", FLOWERS, "--on", "cpu", "--resume", "--epochs", "99999"]
    command += ["--out", out, "--log", log := tmp_path / "log"]
    for number, status in ((signal.SIGKILL, -9), (signal.SIGTERM, -15), (signal.SIGINT, 130)):
        done = position(out) if out.exists() else None
        with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE) as process:
            while process.poll() is None and (not out.exists() or position(out) == done):
                time.sleep(0.01)
            time.sleep(np.random.default_rng().random() / 5)
            process.send_signal(number)
            assert (b"Traceback" in process.communicate()[1], process.returncode) == (False, status)
    epochs = position(out)[0] + 2
    assert run_python(*command, "--epochs", epochs).returncode == 0
    graphc.train(graphc.load(FLOWERS), on="cpu", epochs=epochs, out=tmp_path / "whole")
    assert out.read_bytes() == (tmp_path / "whole").read_bytes()
    assert [record["epoch"] for record in read_log(log)] == list(range(1, epochs + 1))


def test_resuming_with_other_settings_warns(out):
    train(regression(), out=out)
    with pytest.warns(UserWarning, match="from another run: batch was 16"):
        assert train(regression(), out=out, resume=True, batch=8, epochs=2)["epochs"] == 2


@pytest.mark.parametrize(("first", "then"), [("cpu/2", "cpu"), ("cpu", "cpu/2")])
def test_resuming_on_another_number_of_contexts(out, first, then):
    train(whole := regression(), epochs=2)
    train(regression(), out=out, on=first, parallel="data")
    train(g := regression(), out=out, on=then, parallel="data", resume=True, epochs=2)
    for name, expected in to_numpy(dict(whole.params)).items():
        np.testing.assert_allclose(g.params[name], expected, rtol=1e-5)


def test_a_failed_write_loses_no_checkpoint_and_leaves_no_scratch(out):
    train(regression(), out=out)
    before, limits = out.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))  # as a full disk does
    try:
        with pytest.raises(graphc.Error, match=r"cannot write .*weights"):
            train(regression(), out=out, resume=True, epochs=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (out.read_bytes(), list(out.parent.iterdir())) == (before, [out])


def test_the_scratch_of_a_killed_writer_is_cleared_away(out):
    script = """
        import os, sys
        from graphc.files import replacing
        with replacing(sys.argv[1]) as one, replacing(sys.argv[1] + "2") as other:
            one.touch(), other.write_text("another file's"), os._exit(0)
    """
    run_python(out, script=script)
    train(regression(), out=out)
    assert [x.read_text() for x in out.parent.iterdir() if x != out] == ["another file's"]


def test_a_second_trainer_on_the_same_checkpoint_is_refused(out, tmp_path, monkeypatch):
    (link := tmp_path / "link").symlink_to(out)
    refusals = []

    def launch(*arguments):
        with replacing(out) as scratch:  # as in the midst of a save
            scratch.touch()
            with pytest.raises(graphc.Error, match=r"another trainer is writing .*link") as refusal:
                train(regression(), out=link)
        refusals.append(refusal)
        return epoch.launch(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "launch", launch)
        train(regression(), out=out)
    assert refusals
    assert train(regression(), out=link, resume=True, epochs=2)["epochs"] == 2


def test_a_killed_trainers_claim_ends_with_it(out):
    script = """
        import os, sys
        from graphc.files import claiming
        with claiming(sys.argv[1], "refused"):
            os._exit(0)
    """
    with claiming(out, ""):
        assert "Error: refused" in run_python(out, script=script).stderr
    assert run_python(out, script=script).returncode == 0
    train(regression(), out=out)
    assert list(out.parent.iterdir()) == [out]


def test_a_flipped_bit_does_not_resume(out):
    train(regression(), out=out)
    content = bytearray(out.read_bytes())
    content[-3] ^= 1
    out.write_bytes(content)
    with pytest.raises(graphc.Error, match="does not match its checksum"):
        train(regression(), out=out, resume=True, epochs=2)
    assert out.read_bytes() == content


def test_a_loss_that_is_not_finite_stops_training_and_keeps_the_last_good_state(device, out):
    with pytest.raises(graphc.Error, match=r"is (inf|nan) in step . of epoch (\d+)") as stop:
        train(regression(), optimizer=optim.SGD(20), epochs=99, out=out, on=device)
    assert f"has the state after epoch {position(out)[0]}" in str(stop.value)
    assert all(np.isfinite(x).all() for x in safetensors.numpy.load_file(out).values())


def test_params_that_the_last_step_spoiled_are_not_saved(out):
    g = graphc.Graph()
    loss = graphc.sqrt(g.param("w", 0.0)) * g.input("x", ("batch", 3)).sum()
    with pytest.raises(graphc.Error, match=r"'w' is not finite after epoch 1.*nothing was saved"):
        train(g, minimize=loss, batch=50, out=out)
    assert not out.exists()


def test_a_nan_in_the_data_is_named_as_the_cause():
    x = np.where(X[37, 2] == X, np.nan, X)
    with pytest.raises(graphc.Error, match=r"loss is nan .* reads the data's 'x', at \[37, 2\]"):
        train(regression(), DATA | {"x": x})


def test_the_log_has_each_epoch_once_however_the_run_was_cut(out, tmp_path):
    log, options = tmp_path / "log", {"holdout": 0.2, "report": ["loss", "mean"], "out": out}
    train(regression(), epochs=2, log=log, **options)
    log.write_text(log.read_text() + '{"epoch": 3, "loss": 9}\n{"epoch": 4, "lo')
    result = train(regression(), epochs=3, log=log, resume=True, **options)
    records = list(map(json.loads, log.read_text().splitlines()))
    assert [(x["epoch"], x["step"]) for x in records] == [(1, 3), (2, 6), (3, 9)]
    assert [record["loss"] for record in records] == result["losses"]
    assert records[-1]["holdout"] == result["holdout"]
    assert np.average(records[0]["curve"], weights=[16, 16, 8]) == pytest.approx(records[0]["loss"])


def test_logging_changes_no_random_number(tmp_path):
    def losses(**options):
        loss = (g := regression())["loss"] + graphc.random.normal(g, ())
        return train(g, minimize=loss, holdout=0.2, epochs=2, **options)["losses"]

    assert losses(log=tmp_path / "log") == losses()


def test_names_in_a_plot_are_never_markup(tmp_path):
    name, record = r"$\nonsense$ <b>&", {"epoch": 1, "loss": None, "curve": [1, None]}
    plot_logs({name: [record | {"holdout": {name: 1}}], "_other": [record]}, tmp_path / "a.svg")
    assert not list(ElementTree.parse(tmp_path / "a.svg").iter("{http://www.w3.org/2000/svg}b"))
