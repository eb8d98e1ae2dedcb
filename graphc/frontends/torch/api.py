"""The public functions of the PyTorch front end. Each imports PyTorch only when it is called."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from graphc.frontends.torch.report import REPORT, TorchReport
from graphc.model.graph import Graph


def from_torch(
    module: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> Graph:
    """Return a `torch.nn.Module` as a graph. The arguments are those of `torch.export.export`.

    Inputs are named after `forward`'s arguments, params after the `state_dict`, and the results are
    in `outputs`. `compile`'s `training` takes the place of `module.train()` and `module.eval()`.
    """
    from graphc.frontends.torch.modules import imported

    return imported(module, args, kwargs or {}, dynamic_shapes)


def to_torch(graph: Graph, module: Any) -> None:
    """Copy a graph's params into the params and buffers of a module. An error changes nothing."""
    from graphc.frontends.torch.state import copy_back

    copy_back(graph, module)


def torch_report(*, clear: bool = False) -> TorchReport:
    """Return which ops `torch.compile(..., backend="graphc")` has given to whom, so far.

    With `clear`, the next report starts afresh.
    """
    report = copy.deepcopy(REPORT)
    if clear:
        vars(REPORT).update(vars(TorchReport()))
    return report
