"""A test marked `machine(release, *cards)` runs in a process of its own, on that machine."""

import ctypes
import os
from collections import namedtuple

import pytest

from tests.stand_in import machine

Call = namedtuple("Call", "card name arguments")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("machine")
    if marker is None or "STAND_IN_CARDS" in os.environ:
        return None
    arguments = "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", pyfuncitem.nodeid
    done = machine.run(machine.installed_python(), *arguments, on=marker.args, **marker.kwargs)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    assert "1 passed" in done.stdout
    return True


class StandIn:
    @property
    def library(self):
        return ctypes.CDLL("libcuda.so.1")

    def calls(self, *names):
        """Those since the last look, each with the card whose context was current."""
        (take := self.library.stand_in_calls).restype = ctypes.c_char_p
        lines = (line.split() for line in take().decode().splitlines())
        found = (Call(int(card), name, arguments) for card, name, *arguments in lines)
        return [call for call in found if not names or call.name in names]

    def fail(self, function, status, after=0, times=1):
        self.library.stand_in_fail(function.encode(), status, after, times)

    def owner(self, address):
        return self.library.stand_in_owner(ctypes.c_void_p(int(address)))

    @property
    def pushed_contexts(self):
        return self.library.stand_in_depth()


@pytest.fixture
def driver():
    return StandIn()
