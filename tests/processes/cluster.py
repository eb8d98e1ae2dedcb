"""Four hosts, as network namespaces on a bridge, all inside a namespace of the test's own."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.helpers import ROOT

HOSTS = [f"10.99.0.{n}" for n in range(1, 5)]
_HEAD = "10.99.0.254"  # where mpiexec runs
_SET_UP = f"""
set -e
mount -t tmpfs none /run
ip link set lo up
ip link add bridge0 type bridge
ip address add {_HEAD}/24 dev bridge0
ip link set bridge0 up
n=0
for host in {" ".join(HOSTS)}; do
  ip netns add $host
  ip link add port$n type veth peer name eth0 netns $host
  ip link set port$n master bridge0 up
  ip -n $host address add $host/24 dev eth0
  ip -n $host link set eth0 up
  ip -n $host link set lo up
  n=$((n + 1))
done
echo ready
read line
"""
# In place of ssh. A host has a name and a /dev/shm of its own, so nothing passes through memory.
_ENTER = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec $host unshare -ui sh -c "hostname $host; mount -t tmpfs none /dev/shm; exec $*"
"""
_OVER_TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "eth0"}


class Cluster:
    def __init__(self, holder, folder):
        self._inside = [
            "nsenter",
            "-t",
            str(holder),
            *("-U", "-n", "-m"),
            "--preserve-credentials",
            f"--wd={ROOT}",
        ]
        self._enter = folder / "enter"
        self._enter.write_text(_ENTER)
        self._enter.chmod(0o755)

    def run(self, line):
        return subprocess.check_output([*self._inside, *shlex.split(line)], text=True)

    def start(self, *arguments, timeout):
        """Start Python as one rank on each host."""
        launcher = ["-launcher", "ssh", "-launcher-exec", self._enter, "-localhost", _HEAD]
        mpiexec = [
            Path(sys.prefix, "bin", "mpiexec"),
            *launcher,
            "-hosts",
            ",".join(HOSTS),
            "-n",
            "4",
        ]
        variables = (
            os.environ | _OVER_TCP | {"GRAPHC_TIMEOUT": str(timeout), "OMP_NUM_THREADS": "1"}
        )
        pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [*self._inside, *mpiexec, sys.executable, *arguments], env=variables, **pipes
        )

    def bytes_from(self, number):
        return int(
            self.run(f"ip netns exec {HOSTS[number]} cat /sys/class/net/eth0/statistics/tx_bytes")
        )

    def set_link(self, number, state):
        self.run(f"ip link set port{number} {state}")

    def kill(self, number, word=""):
        """Kill a host's processes that have this word in their command line."""
        for process in self.run(f"ip netns pids {HOSTS[number]}").split():
            with suppress(OSError):
                if word in Path(f"/proc/{process}/cmdline").read_text():
                    os.kill(int(process), signal.SIGKILL)


@contextmanager
def cluster(folder):
    if not Path(sys.prefix, "bin", "mpiexec").exists():
        pytest.skip("needs the mpiexec of the `distributed` extra")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = ["sh", "-c", f"exec unshare -Urnm sh -c {shlex.quote(_SET_UP)}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin:/sbin")
        with subprocess.Popen(command, text=True, **pipes) as holder:
            if holder.stdout.readline() != "ready\n":
                pytest.skip(
                    f"network namespaces cannot be made here: {holder.stderr.read().strip()}"
                )
            hosts = Cluster(holder.pid, folder)
            try:
                yield hosts
            finally:
                for number in range(len(HOSTS)):
                    hosts.kill(number)
