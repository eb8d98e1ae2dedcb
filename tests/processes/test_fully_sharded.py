"""Ranks that each hold a share of the state, and their sharded checkpoints."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import graphc
from graphc import optim
from graphc.model import checkpoint, sharded_checkpoint
from graphc.spmd import lookups
from tests.helpers import EXAMPLES, ROOT, assert_close
from tests.passes import test_lookups
from tests.passes.test_shard import batch, classifier
from tests.processes.helpers import run

ROWS = {2: (4, 1), 3: (5, 0, 2), 4: (1, 6, 2, 3)}


def own_rows(feed, rows):
    start = sum(rows[: graphc.rank()])
    return {name: x[start : start + rows[graphc.rank()]] for name, x in feed.items()}


def step_on(on, is_hybrid=False):
    optimizer = optim.Adam(0.01, eps=1e-3, max_grad_norm=0.5)
    return classifier(on, is_hybrid, optimizer, "fully_sharded")


def trained(step, seeds, count):
    """Return the loss and the params after each step, of which a rank has `ROWS[count]`."""
    rows, history = ROWS[count] if graphc.world_size() > 1 else (sum(ROWS[count]),), []
    for seed in seeds:
        loss = step(own_rows(batch(sum(rows), seed), rows)).numpy()
        history.append({"loss": loss} | {name: x.numpy() for name, x in step.graph.params.items()})
    return history


def assert_same_history(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        for name in theirs:
            assert_close(ours[name], theirs[name], 1e-5, name)


@pytest.mark.parametrize(
    ("count", "on"),
    [
        (3, "cpu"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(2, "emulator"), (4, "cpu")]),
        pytest.param(2, "cuda:0", marks=pytest.mark.gpu),
    ],
)
def test_params_equal_those_of_one_context_after_every_step(count, on):
    def train():
        step = step_on(on, is_hybrid=count == 4)
        history = trained(step, range(3), count)
        with mock.patch.object(lookups, "_LEAST_ROUTED_BYTES", 1):
            table = test_lookups.step_of(on, "lazy and clipped")
            rows = [len(x) for x in np.array_split(range(7), count)]
            for feed in test_lookups.feeds()[:2]:
                table(own_rows(feed, rows))
        held = step.graph.store.peek("optimizer/early.weight/power").shape
        return history, held, table.graph.params["words.weight"]

    histories, held, tables = zip(*graphc.spawn(train, count), strict=True)
    assert_same_history(histories[0], trained(step_on("cpu"), range(3), count))
    np.testing.assert_equal(histories, [histories[0]] * count)
    assert held == ((12 // count, 10),) * count
    table = test_lookups.step_of("cpu", "lazy and clipped")
    list(map(table, test_lookups.feeds()[:2]))
    assert_close(tables[0], table.graph.params["words.weight"], 1e-5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint of three ranks after two steps, and what else they saw of saving it."""
    path = tmp_path_factory.mktemp("shards") / "run [1].safetensors"

    def spoil(name, chunk):
        if graphc.rank() == 2:
            raise graphc.Error("the disk is full")

    def train():
        g, errors = (step := step_on("cpu", is_hybrid=True)).graph, []
        for seed in range(2):
            trained(step, [seed], 3)
            with mock.patch.object(
                type(g.store.replicas), "_on_first", None
            ):  # nothing is gathered
                g.save(path)
        g.save(path.with_name("whole.safetensors"), sharded=False)
        history = trained(step, [2], 3)
        unseen = mock.patch.object(
            sharded_checkpoint, "file_of", lambda folder, rank: folder / f"{rank}{graphc.rank()}"
        )
        with pytest.raises(graphc.Error) as failure:
            checkpoint.save(g.store, path, check=spoil, sharded=True)
        errors.append(str(failure.value))
        with unseen, pytest.raises(graphc.Error) as failure:
            g.save(path)
        g.restore(path)
        np.testing.assert_equal(trained(step, [2], 3), history)
        return [*errors, str(failure.value)]

    return path, graphc.spawn(train, 3)


@pytest.mark.slow
def test_a_failed_save_leaves_the_last_set_alone(saved):
    path, errors = saved
    for full, unseen in errors:
        assert full == "the disk is full" and "a folder that all the ranks share" in unseen
    (folder,) = (x for x in path.parent.iterdir() if x.is_dir())
    assert sorted(x.name for x in folder.iterdir()) == [f"{n}.safetensors" for n in range(3)]


def resumed(path, on, count):
    (step := step_on(on)).graph.restore(path)
    return trained(step, (2, 3), count)


@pytest.mark.slow
def test_it_restores_on_any_number_of_contexts_or_ranks(saved):
    path, reference = saved[0], step_on("cpu")
    trained(reference, range(2), 3)
    expected = trained(reference, (2, 3), 2)
    for on in ("cpu", "cpu/4"):
        assert_same_history(resumed(path, on, 2), expected)
    np.testing.assert_equal(
        *(resumed(x, "cpu", 2) for x in (path, path.with_name("whole.safetensors")))
    )
    assert_same_history(graphc.spawn(lambda: resumed(path, "cpu", 2), 2)[1], expected)


def test_a_damaged_set_changes_nothing(saved, tmp_path):
    path = shutil.copytree(saved[0].parent, tmp_path / "copy") / saved[0].name
    (shard,), g = path.parent.glob("*/1.safetensors"), step_on("cpu").graph
    before, whole = g.params["early.weight"].numpy(), shard.read_bytes()
    for damage, message in [
        (lambda: shard.write_bytes(whole[:-1] + b"\x55"), "does not match its checksum"),
        (lambda: shard.write_bytes(whole[:-1]), "not a whole safetensors file"),
        (lambda: shutil.copy(path.with_name("whole.safetensors"), shard), "rank 1 lacks its shard"),
        (shard.unlink, "there is no such file"),
        (lambda: shutil.rmtree(shard.parent), r"needs the folder .*\.ranks-"),
    ]:
        damage()
        with pytest.raises(graphc.Error, match=message):
            g.restore(path)
    np.testing.assert_array_equal(g.params["early.weight"], before)


def test_saving_in_one_process_replaces_the_shards(saved, tmp_path):
    path = shutil.copytree(saved[0].parent, tmp_path / "copy") / saved[0].name
    (g := step_on("cpu").graph).restore(path)
    g.save(path)
    assert not any(x.is_dir() for x in path.parent.iterdir())


def training_command(out, *more):
    options = "--parallel fully_sharded --on cpu --batch 500 --resume --out".split()
    return ["graphc", "train", str(EXAMPLES / "mnist.yaml"), *options, str(out), *map(str, more)]


def rank_that_writes(out):
    for process in sorted(Path("/proc").glob("[0-9]*"), reverse=True):
        with suppress(OSError):
            words = (process / "cmdline").read_text().split("\0")
            if words[1:3] == ["-P", "-c"] and str(out) in words:
                return int(process.name)
    raise AssertionError("no rank is running")


@pytest.mark.parametrize("target", ["launcher", pytest.param("one rank", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_signal_saves_first(target, tmp_path):
    launch, out = [sys.executable, "-m", "graphc", "launch", "-n", "2"], tmp_path / "out"
    command = [*launch, *training_command(out, "--epochs", 10_000)]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as job:
        while not out.exists():
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.05)
        os.kill(rank_that_writes(out) if target == "one rank" else job.pid, signal.SIGTERM)
        said = job.communicate(timeout=60)[1]
    assert job.returncode and f"interrupted; {out} has the state after" in said
    epochs = len(checkpoint.read_notes(out)["losses"].split()) + 2
    for path in (out, whole := tmp_path / "whole"):
        done = run([*launch, *training_command(path, "--epochs", epochs)], {})
        assert done.returncode == 0, done.stderr
    params = [graphc.load(EXAMPLES / "mnist.yaml") for _ in range(2)]
    for g, path in zip(params, (out, whole), strict=True):
        g.restore(path)
    np.testing.assert_equal(*({x: y.numpy() for x, y in g.params.items()} for g in params))
