"""PyTorch's own op_db and module_db through the backend, in float32 with the fallback off.

python -m tests.torch_frontend.databases [ops|modules] [--on CONTEXT] [--samples N] [NAME...]
"""

import argparse
import collections
import copy
import functools
import multiprocessing
import warnings
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

import graphc

MATCHES, REFUSED, NOT_CAPTURED, BY_CONTRACT = "matches", "refused", "not captured", "by contract"
NO_SAMPLES, WRONG, CRASHED = "no float32 samples", "WRONG", "CRASHED"
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}

_UNDEFINED = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided".split()


class Outcome(NamedTuple):
    name: str
    verdict: str
    detail: str = ""


class Case(NamedTuple):
    """A function of tensors alone, with its arguments."""

    function: object
    tensors: list
    module: object = None


def op_name(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


@functools.cache
def entries(kind):
    if kind == "ops":
        from torch.testing._internal import common_methods_invocations as database

        # Dynamo cannot trace the wrapper that seeds random ops, and `evaluated` seeds anyway.
        database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
        return {op_name(op): op for op in database.op_db}
    from torch.testing._internal.common_modules import module_db

    return {module.name: module for module in module_db}


def closed_over(function, args, kwargs):
    leaves, structure = pytree.tree_flatten((args, kwargs))
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def of_tensors(*tensors):
        given = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            given[place] = tensor
        args, kwargs = pytree.tree_unflatten(given, structure)
        return function(*args, **kwargs)

    return of_tensors, [leaves[place] for place in places]


def op_cases(op, device):
    if not op.supports_dtype(torch.float32, device):
        return
    has_gradients = op.supports_autograd and torch.float32 in op.supported_backward_dtypes(device)
    for sample in op.sample_inputs(device, torch.float32, requires_grad=has_gradients):
        yield Case(*closed_over(op.op, (sample.input, *sample.args), sample.kwargs))


def module_cases(info, device):
    if torch.float32 not in info.supported_dtypes(device):
        return
    for training in (True, False) if info.train_and_eval_differ else (True,):
        options = {"device": device, "dtype": torch.float32, "requires_grad": True}
        for sample in info.module_inputs_func(info, training=training, **options):
            made, called = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(device).train(training)
            yield Case(*closed_over(module, called.args, called.kwargs), module)


def evaluated(function, case):
    """Return the results, the gradients of a random sum of them, and the module's buffers."""
    torch.manual_seed(0)
    results = [x for x in pytree.tree_leaves(function(*case.tensors)) if x is not None]
    state = [*case.module.parameters(), *case.module.buffers()] if case.module else []
    sources = [x for x in (*case.tensors, *state) if x.requires_grad]
    ends = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    grads = []
    if ends and sources:
        source = torch.Generator().manual_seed(1)
        seeds = [torch.randn(x.shape, generator=source).to(x) for x in ends]
        found = torch.autograd.grad(ends, sources, seeds, allow_unused=True)
        grads = [
            torch.zeros_like(x) if g is None else g for x, g in zip(sources, found, strict=True)
        ]
    return {"results": results, "gradients": grads, "state": [x.clone() for x in state]}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def evaluated_from_torch(case, on, expected):
    """Like `evaluated`, with our gradients. `expected` says which results have any."""
    g = graphc.from_torch(Function(case.function), tuple(x.detach() for x in case.tensors))
    results, source = list(g.outputs.values()), torch.Generator().manual_seed(1)
    if not results:
        return expected | {"results": []}
    pairs = zip(results, expected["results"], strict=True)
    ends = [y for y, theirs in pairs if isinstance(theirs, torch.Tensor) and theirs.requires_grad]
    loss = sum(graphc.sum(y * torch.randn(y.shape, generator=source).numpy()) for y in ends)
    sources = [
        x for x, given in zip(g.inputs.values(), case.tensors, strict=True) if given.requires_grad
    ]
    found = {
        "results": results,
        "gradients": graphc.grad(loss, sources) if ends else [],
        "state": [],
    }
    inputs = dict(zip(g.inputs, (x.detach() for x in case.tensors), strict=True))
    return pytree.tree_map(lambda x: torch.tensor(x.numpy()), graphc.compile(found, on=on)(inputs))


def is_random(case):
    """Whether eager PyTorch draws from its generator."""
    drawn = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            before = states()
            result = func(*args, **kwargs or {})
            drawn.append(not all(map(torch.equal, before, states())))
            return result

    def states():
        return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]

    with Watch():
        case.function(*case.tensors)
    return any(drawn)


def verdict_of(name, case, on, exports=False):
    try:
        if isinstance(case.module, torch.nn.modules.lazy.LazyModuleMixin):
            case.function(*case.tensors)
        state = case.module and copy.deepcopy(case.module.state_dict())
        expected = evaluated(case.function, case)
    except Exception:  # eager PyTorch itself has no answer, such as a gradient
        return NO_SAMPLES, ""
    options = {"fallback": False} | ({} if "cuda" in on else {"on": on})
    torch._dynamo.reset()
    compiled = torch.compile(
        case.function, backend="graphc", fullgraph=True, dynamic=False, options=options
    )
    if case.module:
        case.module.load_state_dict(state)
    try:
        actual = evaluated_from_torch(case, on, expected) if exports else evaluated(compiled, case)
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, graphc.Error) and "cannot run these ops" in str(cause):
            return REFUSED, str(cause).splitlines()[1].strip()
        if isinstance(cause, graphc.Error) and "PyTorch cannot export" in str(cause):
            return NOT_CAPTURED, repr(cause)[:300]
        return CRASHED if traced_alone(case) else NOT_CAPTURED, repr(cause)[:300]
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **TOLERANCE)
    except AssertionError as error:
        if "cuda" in on and name == "logcumsumexp" and matches_on_the_cpu(actual, case):
            return MATCHES, ""
        if name in _UNDEFINED or is_random(case):
            assert types_of(actual) == types_of(expected)
            return BY_CONTRACT, "undefined" if name in _UNDEFINED else "other random numbers"
        if (
            not exports
            and (theirs := traced_alone(case))
            and types_of(theirs) != types_of(expected)
        ):
            return NOT_CAPTURED, "PyTorch traces other shapes than it computes"
        return WRONG, " ".join(str(error).split())[:300] + f" {[x.shape for x in case.tensors]}"
    return MATCHES, ""


def matches_on_the_cpu(actual, case):
    """For logcumsumexp's gradient, PyTorch's own devices differ by more than the tolerance."""
    tensors = [x.detach().cpu().requires_grad_(x.requires_grad) for x in case.tensors]
    try:
        expected = evaluated(case.function, case._replace(tensors=tensors))
        options = {"equal_nan": True, "check_device": False}
        torch.testing.assert_close(actual, expected, **options, **TOLERANCE)
    except AssertionError:
        return False
    return True


def traced_alone(case):
    """Return the case as PyTorch captures and runs it with no compiler at all, if it can."""
    torch._dynamo.reset()
    function = torch.compile(case.function, backend="aot_eager", fullgraph=True, dynamic=False)
    try:
        return evaluated(function, case)
    except Exception:
        return None


def types_of(results):
    return pytree.tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), results)


def outcome_of(kind, name, on="cpu", samples=None, exports=False):
    """Run an entry's samples, or so many, evenly spread. The worst verdict is the entry's."""
    device, verdicts = "cuda" if "cuda" in on else "cpu", {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        cases = list((op_cases if kind == "ops" else module_cases)(entries(kind)[name], device))
        for case in cases[:: -(-len(cases) // samples) or 1] if samples else cases:
            verdict, detail = verdict_of(name, case, on, exports)
            verdicts.setdefault(verdict, detail)
            if verdict in (WRONG, CRASHED) or (
                verdict in (REFUSED, NOT_CAPTURED) and MATCHES not in verdicts
            ):
                break
    order = WRONG, CRASHED, REFUSED, NOT_CAPTURED, BY_CONTRACT, MATCHES
    worst = next((verdict for verdict in order if verdict in verdicts), NO_SAMPLES)
    return Outcome(name, worst, verdicts.get(worst, ""))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.torch_frontend.databases")
    parser.add_argument("kind", choices=["ops", "modules"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--on", default="cpu")
    parser.add_argument("--samples", type=int, help="of each entry; by default, all")
    parser.add_argument("--every", type=int, default=1, help="take every nth entry")
    parser.add_argument(
        "--from-torch", action="store_true", help="for ops, in place of the backend"
    )
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_intermixed_args()
    names = options.names or list(entries(options.kind))[:: options.every]
    run = functools.partial(
        outcome_of, options.kind, on=options.on, samples=options.samples, exports=options.from_torch
    )
    counts = collections.Counter()
    with multiprocessing.get_context("spawn").Pool(options.workers) as pool:
        for outcome in pool.imap_unordered(run, names):
            counts[outcome.verdict] += 1
            print(*outcome, sep="\t", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return counts[WRONG] + counts[CRASHED] > 0


if __name__ == "__main__":
    raise SystemExit(main())
