"""The passes, in order."""

from __future__ import annotations

from collections.abc import Mapping

from graphc.card import Card
from graphc.ir.dag import Computation
from graphc.passes.guard import guard_updates
from graphc.passes.products import absorb_transposes, expand_thin_products
from graphc.passes.results import separate_results
from graphc.passes.simplify import simplify
from graphc.passes.specialize import specialize
from graphc.passes.split import split_long_sums
from graphc.passes.streams import attach_streams


def optimize(
    computation: Computation, sizes: Mapping[str, int], training: bool, card: Card
) -> tuple[Computation, dict[int, str]]:
    """The computation, ready to be fused, and the messages for its fault codes."""
    computation = specialize(computation, sizes, training)
    computation = simplify(computation)
    computation = attach_streams(computation)
    computation, faults = guard_updates(computation)
    computation = absorb_transposes(computation)
    computation = expand_thin_products(computation)
    computation = split_long_sums(computation, card)
    computation = simplify(computation)
    computation = separate_results(computation)
    computation.verify()
    return computation, faults
