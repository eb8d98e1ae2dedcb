import os

import pytest

import graphc


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--update-snapshots", action="store_true", help="rewrite tests/snapshots")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests' kernels out of the user's cache, unless a cache is named."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    os.environ.setdefault("GRAPHC_CACHE_DIR", str(shared / "kernels"))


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
