"""The fuzzer can fail: it finds faults that are put into the compiler, and shrinks them."""

import random
from dataclasses import replace
from unittest import mock

import pytest

from graphc.autodiff import forward
from graphc.autodiff import reverse as gradient
from graphc.autodiff.zeros import DENSE, KnownZeros
from graphc.codegen.writer import VectorLoop
from graphc.fusion import fuser as fuse
from graphc.ir.scalar import subexpressions
from graphc.kernels.conv import channels_last as convolutions
from graphc.kernels.gemm import lowering as engines
from graphc.ops import elementwise, identities, indexing
from graphc.ops.attention import RESIDUAL, Attention
from graphc.ops.reduce import Max
from graphc.ops.scatter_rows import SortedIds
from graphc.ops.tuples import element, producer_of
from graphc.passes import row_updates
from graphc.spmd.collectives import RankBuilder
from tests.fuzz import edges, graphs, layers
from tests.fuzz.campaign import run_batch
from tests.fuzz.checking import assert_agrees, check
from tests.fuzz.graphs import written
from tests.fuzz.shrinking import shrink
from tests.fuzz.trials import Trial
from tests.fuzz.writer import Writer


def wrapping(owner, name, faulty):
    """`faulty` takes the real function, and then its arguments."""
    real = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *arguments: faulty(real, *arguments))


def zero_absorbs(real, name, operands):
    is_absorbed = name == "multiply" and operands[1].op.uniform_value == 0
    return operands[1] if is_absorbed else real(name, operands)


def loses_the_turn(real, *arguments):
    stored, axes = real(*arguments) or (None, None)
    is_square = stored is not None and stored.ndim > 1 and len({*stored.shape[-2:]}) == 1
    return stored and (stored.mT if is_square else stored, axes)


FAULTS = {
    "a maximum starts from zero": mock.patch.object(Max, "identity", lambda *_: 0),
    "the first update wins": mock.patch.object(
        row_updates, "SortedIds", lambda ids, extent, axis, last_first: SortedIds(ids, extent, axis)
    ),
    "an update overwrites what others read": mock.patch.object(
        fuse._Fuser, "_try_in_place", lambda *_: True
    ),
    "float32 is rounded to TF32": wrapping(
        engines, "_engines", lambda real, plain, _, *rest: list(real(plain, "tf32", *rest))[-1:]
    ),
    "a context's share is lost": wrapping(
        RankBuilder, "all_reduce", lambda real, self, flat, *_: flat
    ),
    "a sunk transpose is wrong": wrapping(convolutions, "_sunk", loses_the_turn),
}
IN_PASSES = {"the first update wins", "a context's share is lost", "a sunk transpose is wrong"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault):
    device = "cpu" if fault in IN_PASSES else "emulator"
    with FAULTS[fault]:
        failures = (x for seed in range(40) for x in run_batch(device, seed, attempts=0).failures)
        failure = next(failures)
    assert not check(device, failure.trial, failure.texts).failures


def recursing(real, sweep, scalar, level):
    if sweep._known(scalar) is None and scalar not in sweep._inlined:
        sweep._inlined.update(texts_of(sweep, subexpressions(scalar), sweep._own_level(scalar)))
    return real(sweep, scalar, level)


def texts_of(sweep, scalars, level):
    return {scalar: sweep._text(scalar, level) for scalar in scalars}


def without_residual(real, op, slot, *arguments):
    if (term := real(op, slot, *arguments)) is NotImplemented or term is None:
        return term
    operands = list((results := producer_of(term)).operands)
    operands[RESIDUAL] *= 0
    return element(term.graph.apply(results.op, *operands), term.op.number)


# Each with the move that is meant to find it, and the kind of failure.
AT_EDGES = {
    "attention loses log(sum)": (
        wrapping(Attention, "vjp", without_residual),
        layers.attention_at_extremes,
        "differs",
    ),
    "a carry's zero meets a slope": (
        mock.patch.object(KnownZeros, "kept", lambda *arguments: arguments[-1]),
        edges.unused_carry,
        "wrong gradient",
    ),
    "a slice's zero meets a slope": (
        mock.patch.object(KnownZeros, "left_by", lambda *_: DENSE),
        edges.left_out,
        "wrong gradient",
    ),
    "a norm is steep at zero": (
        mock.patch.object(gradient, "is_steep_at_zero", lambda _: False),
        edges.norm_at_zero,
        "wrong gradient",
    ),
    "impossible terms have a difference": (
        mock.patch.object(elementwise, "_share", lambda a, b: elementwise.sigmoid(a - b)),
        edges.log_sum,
        "wrong gradient",
    ),
    "a VJP is wrong": (
        mock.patch.object(elementwise, "_over_norm", lambda x, norm: x / (norm + 1)),
        edges.norm_at_zero,
        "wrong gradient",
    ),
    "the writer recurses": (
        wrapping(VectorLoop, "_text", recursing),
        edges.deep_chain,
        "RecursionError",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", AT_EDGES)
def test_a_fault_at_an_edge_is_found(fault):
    planted, move, kind = AT_EDGES[fault]
    device, trial = "cpu" if kind == "wrong gradient" else "emulator", Trial()
    texts = (written(Writer(random.Random(seed), trial), [move]) for seed in range(40))
    with planted:
        failure = next(x for text in texts for x in check(device, trial, {"g": text}).failures)
    assert failure.kind.startswith(kind)
    assert not check(device, trial, failure.texts).failures


IN_TRANSFORMS = {
    "every example reads the first": (
        mock.patch.object(indexing, "_into_merged", lambda indices, _: indices.value),
        [graphs.mapped],
    ),
    "a tangent meets a norm's slope at zero": (
        mock.patch.object(forward, "through_norm", lambda tangent, *_: tangent),
        [edges.norm_at_zero, graphs.tangent],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", IN_TRANSFORMS)
def test_a_fault_in_a_transform_is_found(fault):
    (planted, recipe), trial = IN_TRANSFORMS[fault], Trial()
    texts = (written(Writer(random.Random(seed), trial), recipe) for seed in range(200))
    with planted:
        failure = next(x for text in texts for x in check("cpu", trial, {"g": text}).failures)
    assert not check("cpu", trial, failure.texts).failures


def test_a_failure_shrinks_to_a_test_that_fails():
    text = """
x0 = given('$x0', (4, 20), 'float32', 'special')
v1 = graphc.tanh(x0).T
with recompute():
    v2 = graphc.multiply(v1, 0)
v3 = v2[1:] + 1
output(v1)
output(v3)
"""
    with wrapping(identities, "simplified", zero_absorbs):
        (failure,) = check("cpu", Trial(lowered=("splits",)), {"g": text}).failures
        small = shrink("cpu", failure)
        with pytest.raises(AssertionError, match="output 0"):
            exec(str(small), {"assert_agrees": assert_agrees, "Trial": Trial, "device": "cpu"})
    assert small.trial == replace(failure.trial, lowered=())
    assert "multiply" in small.texts["g"]
    assert "tanh" not in small.texts["g"]
