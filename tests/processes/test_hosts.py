"""A job on four hosts, over real MPI on TCP."""

import sys
import time

import numpy as np
import pytest

import graphc
from tests.helpers import EXAMPLES
from tests.processes.cluster import cluster
from tests.processes.helpers import run
from tests.processes.test_fully_sharded import training_command

pytestmark = pytest.mark.slow
EPOCHS, TIMEOUT = 12, 8


def params_in(path):
    (g := graphc.load(EXAMPLES / "mnist.yaml")).restore(path)
    return {name: x.numpy() for name, x in g.params.items()}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The params that four ranks of one host end with."""
    out = tmp_path_factory.mktemp("local") / "out"
    launch = [sys.executable, "-m", "graphc", "launch", "-n", "4"]
    done = run([*launch, *training_command(out, "--epochs", EPOCHS)], {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    return params_in(out)


def loses_power(hosts):
    hosts.set_link(2, "down")
    hosts.kill(2)


MISHAPS = {
    "none": (None, ""),
    "cut off": (lambda hosts: hosts.set_link(2, "down"), "graphc: rank 2 does not respond"),
    "loses power": (loses_power, "graphc: rank 2 does not respond"),
    "rank is killed": (lambda hosts: hosts.kill(2, "--parallel"), "graphc: rank 2 was killed"),
}


@pytest.mark.parametrize(("mishap", "verdict"), MISHAPS.values(), ids=MISHAPS)
def test_four_hosts_give_the_bits_of_four_local_ranks(mishap, verdict, expected, tmp_path):
    command = ["-m", *training_command(out := tmp_path / "out", "--epochs", EPOCHS)]
    with cluster(tmp_path) as hosts:
        if mishap:
            job = hosts.start(*command, timeout=TIMEOUT)
            while not out.exists():
                assert job.poll() is None, job.stderr.read()
                time.sleep(0.02)
            mishap(hosts)
            said = job.communicate(timeout=TIMEOUT + 10)[1]
            assert job.returncode and verdict in said, said
            hosts.set_link(2, "up")
        job = hosts.start(*command, timeout=90)
        said = job.communicate(timeout=300)[1]
        assert job.returncode == 0, said
        assert all(hosts.bytes_from(number) > 10e6 for number in range(4))
    np.testing.assert_equal(params_in(out), expected)
