"""The negative log-likelihood, which selects its class and so fuses with a log-softmax."""

from __future__ import annotations

from typing import Any

from graphc.frontends.torch.table import translates
from graphc.ir import dtypes
from graphc.nn.losses import one_hot
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.indexing import take
from graphc.ops.movement import moveaxis
from graphc.ops.passing import stop_gradient, where
from graphc.ops.reduce import wide_float

NONE, MEAN = 0, 1  # of the reductions


@translates("nll_loss_forward nll_loss2d_forward")
def nll_loss(
    log_p: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> list[Value | None]:
    target = target if log_p.ndim > 1 else target.reshape(())
    is_kept = target.astype(dtypes.INT64) != ignored
    own, counts = where(is_kept, target, 0), is_kept.astype(dtypes.widened(log_p.dtype))
    counts = counts if weight is None else counts * take(stop_gradient(weight), own)
    terms = moveaxis(wide_float(log_p), min(1, log_p.ndim - 1), -1)
    classes: Any = terms.shape[-1]
    is_class = one_hot(own, classes, bool) & is_kept[..., None]
    losses, total = -reduce.sum(where(is_class, terms, 0), -1) * counts, reduce.sum(counts)
    if reduction == NONE:
        return [losses, None if target.ndim else total]
    mean = reduce.sum(losses) / total
    mean.graph.divisors[mean] = total
    return [mean if reduction == MEAN else reduce.sum(losses), total]
