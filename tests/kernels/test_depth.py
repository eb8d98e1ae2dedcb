"""Models of any depth."""

import functools
import sys

import numpy as np
import pytest

import graphc
from graphc.codegen import templates
from graphc.runtime import toolchain
from graphc.runtime.cuda import nvcc
from graphc.runtime.cuda.compiler import flags_for
from tests.helpers import assert_close, evaluate, normal, plan_of

X = normal(4, 4) / 4
LINKS = {
    "horner": lambda m, h, x: h * x + 0.5,
    "tanh": lambda m, h, x: m.tanh(h),
    "views": lambda m, h, x: m.flip(h, 0).T,
}


def chain(module, link, count, x):
    return functools.reduce(lambda h, _: LINKS[link](module, h, x), range(count), x)


def test_long_chains(device):
    def chains(module, x):
        return [chain(module, link, 600, x) for link in LINKS]

    assert_close(evaluate(functools.partial(chains, graphc), X, on=device), chains(np, X), 1e-5)


def test_nvcc_compiles_the_deepest_kernel(tmp_path):
    plan = plan_of(functools.partial(chain, graphc, "horner", 2000), X)
    (source := tmp_path / "kernel.cu").write_text(plan.kernels[0].source)
    assert len(plan.kernels) > 1, "a deeper one is possible"
    flags = (
        *flags_for(plan.codes),
        "-arch=sm_90a",
        *(f"-I{path}" for path in templates.INCLUDE_PATH),
        "--cubin",
    )
    compiler = nvcc.choose("sm_90a").path
    assert "warning" not in toolchain.run(compiler, *flags, source, "-o", tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("link", LINKS)
def test_chains_in_a_scans_gradient(link):
    def gradient(x):
        def step(h, _):
            return chain(graphc, link, 600, h @ x) @ chain(graphc, link, 600, x), None

        return graphc.grad(graphc.sum(graphc.scan(step, x, length=3)[0]), [x])

    assert all("__global__" in kernel.source for kernel in plan_of(gradient, X).kernels)


@pytest.mark.slow
def test_work_grows_linearly():
    """Counted in calls, which unlike seconds are the same in every run."""

    def calls(count):
        total = 0

        def counter(*_):
            nonlocal total
            total += 1

        sys.setprofile(counter)
        try:
            plan = plan_of(functools.partial(chain, graphc, "horner", count), X)
            assert all(kernel.source for kernel in plan.kernels)
        finally:
            sys.setprofile(None)
        return total

    assert calls(8000) < 4.2 * calls(2000)


def test_scans_nest_to_a_limit():
    def nested(depth, x):
        if not depth:
            return 2 * x
        return graphc.scan(lambda h, _: (nested(depth - 1, h), None), x, length=1)[0]

    assert evaluate(functools.partial(nested, 64), 3.0) == 6
    with pytest.raises(graphc.Error, match="at most 64 deep"):
        evaluate(functools.partial(nested, 65), 3.0)
