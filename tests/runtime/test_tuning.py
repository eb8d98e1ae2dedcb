import numpy as np
import pytest

from benchmarks import models
from graphc.kernels.gemm.ops import Engine
from graphc.runtime import autotune, cache
from tests.helpers import normal
from tests.kernels.forcing import forcing


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))


def tiles_in(program):
    bodies = (body for kernel in program.plan().kernels for body in kernel.bodies)
    return [body.config.tile for body in bodies if body.fusion.anchor]


@pytest.mark.parametrize(
    ("dtype", "engine"),
    [("bfloat16", Engine.WGMMA), ("float32", Engine.WGMMA), ("float64", Engine.MMA)],
)
def test_a_winner_is_remembered_and_changes_no_bit(dtype, engine, cuda_device, monkeypatch):
    measure, measured = autotune.measure, []

    def the_last_wins(fusion, configs, context):
        measured.extend(config.tile for config in measure(fusion, configs, context))
        assert len(measured) == len(configs), "a config was dropped, since it gave other bits"
        return {config: 1 / (number + 1) for number, config in enumerate(configs)}

    monkeypatch.setattr(autotune, "measure", the_last_wins)
    inputs = {"a": normal(40, 136, dtype=dtype), "b": normal(136, 72, dtype=dtype)}
    with forcing(engine):
        program, later = (models.product(cuda_device, 40, 136, 72, dtype, None) for _ in range(2))
        before = program(inputs).numpy()
        program.tune()
        assert tiles_in(program) == tiles_in(later) == measured[-1:] != measured[:1]
        np.testing.assert_array_equal(program(inputs).numpy(), before)

        (record,) = cache.directory().glob("tuned-*/*")
        record.write_bytes(b"\xff damaged")
        assert tiles_in(models.product(cuda_device, 40, 136, 72, dtype, None)) == measured[:1]
