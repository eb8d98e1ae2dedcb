import torch

import graphc


def place_of(device):
    """Return where the tensors lie that are to run on one of our devices."""
    return "cuda" if "cuda" in device else "cpu"


def compiled(function, device="cpu", fallback=False, **more):
    options = {"fallback": fallback} | ({} if "cuda" in device else {"on": device})
    return torch.compile(function, backend="graphc", options=options, **more)


def assert_close(actual, expected, tolerance=1e-4):
    """Compare tensors, or lists or dicts of them, to within a share of the largest of them all."""
    actual, expected = (torch.utils._pytree.tree_map(as_tensor, x) for x in (actual, expected))
    leaves = [x for x in torch.utils._pytree.tree_leaves(expected) if x is not None and x.numel()]
    largest = max((float(x.abs().max()) for x in leaves if x.is_floating_point()), default=0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * largest)


def as_tensor(x):
    if isinstance(x, graphc.Array):
        return torch.from_numpy(x.numpy().copy())
    return x.detach().cpu() if isinstance(x, torch.Tensor) else x
