import json
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import graphc
from graphc.artifact_json import from_data, to_data
from graphc.ir import dtypes
from graphc.model.runner import Runner

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
# A few units in the last place of each type.
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-6, "float64": 1e-13}


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype="int32", seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def declare(*arrays):
    """A graph with an input like each array, and the mapping that feeds them."""
    graph = graphc.Graph()
    feed = {f"x{number}": np.asarray(array) for number, array in enumerate(arrays)}
    return [graph.input(name, array.shape, array.dtype) for name, array in feed.items()], feed


def to_numpy(results):
    if isinstance(results, dict):
        return {key: to_numpy(result) for key, result in results.items()}
    return (
        [to_numpy(each) for each in results]
        if isinstance(results, list | tuple)
        else results.numpy()
    )


def evaluate(function, *arrays, on="cpu", **options):
    """`function` of the arrays. The emulator runs it in both orders of threads."""
    inputs, feed = declare(*arrays)
    program = graphc.compile(function(*inputs), on=on, **options)
    first = to_numpy(program(feed))
    if on != "cpu":
        np.testing.assert_equal(
            _bits(to_numpy(program(feed))), _bits(first), "a second run differs"
        )
    return first


def _bits(results):
    if isinstance(results, np.ndarray):
        return results.tobytes()
    return [_bits(each) for each in (results.values() if isinstance(results, dict) else results)]


def plan_of(function, *arrays, **options):
    return graphc.compile(function(*declare(*arrays)[0]), on="cpu", **options).plan()


@contextmanager
def counting_plans():
    """A list of the plans that are loaded meanwhile."""
    loaded, load = [], Runner._load

    def counted(runner, setting):
        loaded.append(setting)
        return load(runner, setting)

    with mock.patch.object(Runner, "_load", counted):
        yield loaded


def assert_close(actual, expected, tolerance=None, label=""):
    """Floats agree to `tolerance`, relative to the reference's norm; all else exactly."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, label
    if actual.dtype not in dtypes.FLOATS:
        np.testing.assert_array_equal(actual, expected, label)
        return
    tolerance = TOLERANCES[actual.dtype.name] if tolerance is None else tolerance
    actual, expected = actual.astype("float64"), expected.astype("float64")
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite], label)
    error, norm = (
        np.linalg.norm(actual[finite] - expected[finite]),
        np.linalg.norm(expected[finite]),
    )
    assert error <= tolerance * norm, f"{label} is off by {error:.2e}, in a norm of {norm:.2e}"


def run_python(*arguments, script=None, **options):
    """A fresh interpreter, for what a process does once: importing, starting up, exiting."""
    arguments = ["-c", textwrap.dedent(script), *arguments] if script else arguments
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def row_writes_of(plan):
    """For each fusion that writes rows in place, how many arrays it writes so."""
    fusions = (body.fusion for kernel in plan.kernels for body in kernel.bodies)
    counts = (sum(x.dag[node].op.writes_in_place for node in x.anchors) for x in fusions)
    return list(filter(None, counts))


def through_json(artifact):
    data, constants = to_data(artifact)
    return from_data(json.loads(json.dumps(data)), constants)
