import ctypes
import itertools
from contextlib import closing

import pytest

from tests.deploy.calling import DeviceMemory, Export
from tests.deploy.emulated import for_the_emulator


@pytest.fixture
def driver(request):
    """NVIDIA's if the test runs on a GPU, and else the emulator's."""
    if request.node.get_closest_marker("gpu"):
        yield ctypes.CDLL("libcuda.so.1")
    else:
        with for_the_emulator() as emulated:
            yield emulated


@pytest.fixture
def memory(driver):
    with closing(DeviceMemory(driver)) as own:
        yield own


@pytest.fixture
def exported(driver, tmp_path):
    """A function that exports a program and loads its library."""
    exports, numbers = [], itertools.count()

    def export(program, name="model", **options):
        program.export(folder := tmp_path / f"export {next(numbers)}", name=name, **options)
        exports.append(Export(folder, name))
        return exports[-1]

    yield export
    for instance in (x for each in exports for x in each.instances):
        instance.close()
