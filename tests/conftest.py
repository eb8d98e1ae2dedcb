import gc
import os
from unittest import mock

import pytest

import graphc
from graphc.model.plan_cache import StoredPlan
from graphc.runtime.cuda import compiler
from tests.helpers import through_json
from tests.schedule.ways import BY_ROWS, WAYS, running_loops

_EFFORT_A_MODULE = 300_000
_LONGEST = [f"test_{x}" for x in "sanitizer examples networks real_models cards models".split()]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--update-snapshots", action="store_true", help="rewrite tests/snapshots")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests' kernels out of the user's cache, unless a cache is named.

    Plans are not cached, since tests patch the compiler, which no plan's key can show.
    """
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    os.environ.setdefault("GRAPHC_CACHE_DIR", str(shared / "kernels"))
    os.environ["GRAPHC_CACHE_PLANS"] = "0"


@pytest.fixture(scope="session", autouse=True)
def stored_artifacts():
    """Every artifact is read back from JSON, as it is when a user's plan cache has it."""
    original = StoredPlan.artifact
    with mock.patch.object(StoredPlan, "artifact", lambda plan: through_json(original(plan))):
        yield


@pytest.fixture(scope="session", autouse=True)
def few_modules():
    """Starting nvcc costs as much as a kernel, and the other workers fill the cores."""

    def batches(codes):
        count = 1 + sum(code.effort for code in codes) // _EFFORT_A_MODULE
        with mock.patch.object(compiler, "_MOST_MODULES", min(count, compiler._MOST_MODULES)):
            return balanced(codes)

    balanced, is_crowded = compiler._balanced, "PYTEST_XDIST_WORKER" in os.environ
    crowded = {"_balanced": batches, "_MOST_AHEAD": 0} if is_crowded else {"_balanced": balanced}
    with mock.patch.multiple(compiler, **crowded):
        yield


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left with one of them at the end."""
    items.sort(key=lambda item: item.path.stem not in _LONGEST)


def pytest_report_teststatus(report, config):
    """Name a GPU test as soon as it fails, so that a run that is cut short has said so."""
    if report.failed and config.getoption("--require-gpu"):
        return "failed", f"\nFAILED {report.nodeid}\n", "FAILED"
    return None


def pytest_collection_finish():
    gc.freeze()  # or every collection of garbage would search PyTorch and all the tests
    gc.set_threshold(20_000)  # planning makes many small objects, and few cycles


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            graphc.contexts("cuda:0")
        except graphc.Error as error:
            (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(str(error))


GPU = pytest.param("cuda:0", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", "emulator", GPU])
def device(request):
    return request.param


@pytest.fixture(params=["emulator", GPU])
def cuda_device(request):
    """The devices that run the generated CUDA."""
    return request.param


_WAYS = [("cpu", None), ("cpu", "replayed")]
_WAYS += [
    pytest.param(("emulator", way), marks=[pytest.mark.slow] * (way in ("cluster", "mail")))
    for way in (*WAYS, BY_ROWS)
]
_WAYS += [pytest.param(("cuda:0", way), marks=pytest.mark.gpu) for way in (*WAYS, BY_ROWS)]


@pytest.fixture(params=_WAYS, ids=lambda pair: f"{pair[0]}-{pair[1]}")
def looping(request):
    """A device, on which every loop is made to run in one way."""
    on, way = request.param
    with running_loops(way):
        yield on


_SEVERAL = {
    "cpu": lambda count: f"cpu/{count}",
    "emulator": lambda count: f"emulator/{count}",
    "shares": lambda count: f"cuda:0/{count}",
    "repeats": lambda count: ["cuda:0"] * count,
    "cards": lambda count: [f"cuda:{number % 2}" for number in range(count)],
}
_ON_GPUS = [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("shares", "repeats", "cards")]


@pytest.fixture(params=["cpu", "emulator", *_ON_GPUS])
def several(request):
    """A function that gives so many contexts of one kind."""
    if request.param == "cards" and len(graphc.contexts("cuda:all")) < 2:
        pytest.skip("needs two GPUs")
    return lambda count: graphc.contexts(_SEVERAL[request.param](count))
