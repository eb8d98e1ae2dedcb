import os
import subprocess
import sys
import textwrap

from graphc.processes.mpiexec import mpiexec
from tests.helpers import ROOT


def run_job(way, script, *arguments, n=2, timeout=None):
    """A script under `graphc launch`, or under a plain mpiexec."""
    program = [str(each) for each in (script, *arguments)]
    if way == "launch":
        options = ["-n", str(n), *(["--timeout", str(timeout)] if timeout else [])]
        command, environment = [sys.executable, "-m", "graphc", "launch", *options, *program], {}
    else:
        command, environment = mpiexec([sys.executable, *program], n, timeout)
    return run(command, environment)


def run(command, environment):
    environment = {**os.environ, **environment}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), environment.get("PYTHONPATH", "")])
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)


def write_script(folder, text):
    (path := folder / "script.py").write_text(textwrap.dedent(text))
    return path
