"""Choosing how each attention runs: in tiles, in splits of its keys, or as ordinary ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.kernels.attention.bits import through_bits
from graphc.kernels.attention.masks import MaskSimplifier, gathers_each_score
from graphc.kernels.attention.ops import TIME_MAJOR, FlashAttention
from graphc.kernels.attention.split_kv import MOST_ROWS, SPLIT_KEYS, in_splits
from graphc.kernels.attention.tiles import choose_tile
from graphc.kernels.family import LoweringOptions
from graphc.kernels.layouts import find_strides
from graphc.ops.attention import (
    BIAS,
    FORWARD,
    GAIN,
    KEEP,
    KEY,
    QUERY,
    VALUE,
    Attention,
)
from graphc.ops.collective import materialize
from graphc.ops.core import Builder, Value
from graphc.ops.movement import permute_dims
from graphc.ops.tuples import elements
from graphc.passes.simplify import simplify

_LIKE = {"output": QUERY, "query": QUERY, "key": KEY, "value": VALUE}  # the results' operands
_FEWEST_QUERIES = 5  # fewer would leave nearly all of an ordinary tile empty
_FEWEST_KEYS = 64  # to split. The scores of fewer are cheaper to store.
_LONG_CACHE = 512  # keys, from which splits are better for as many queries as fill one tile
_DEEPEST = 8  # maps between a projection and attention
_MOST_KEYS_FOR_BITS = 32  # times a head's size, so that memory stays linear in the sequence


def tile_attention(computation: Computation, options: LoweringOptions) -> Computation:
    """Give each attention its kernels, or where none would serve, expand it into ordinary ops."""
    masks, ops = MaskSimplifier(), (computation.dag[x].op for x in computation.live_nodes())
    has_gradients = any(isinstance(op, Attention) and op.results != FORWARD for op in ops)
    card, is_invariant = options.card, options.is_batch_invariant

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> list[Value] | None:
        if type(op) is not Attention:
            return None
        q, v = operands[QUERY], operands[VALUE]
        tile = choose_tile(op, q.type, v.type, card, is_invariant)
        if tile is None or q.size == 0 or v.size == 0:
            return op.expanded(*operands)
        if _is_worth_splitting(op, operands, has_gradients, options):
            operands, is_causal = masks.simplified(operands)
            op = replace(op, is_causal=op.is_causal or is_causal)
            return in_splits(op, operands, tile, card, is_invariant)
        if q.type.extents[2] < _FEWEST_QUERIES and not is_invariant:
            return op.expanded(*operands)
        operands = [*map(_in_order_of_source, operands[:3]), *operands[3:]]
        # A result has its operand's layout, which the layers around it will want.
        turned = tuple(x in _LIKE and _is_time_major(operands[_LIKE[x]]) for x in op.results)
        operands, is_causal = masks.simplified(operands)
        keep = operands[KEEP]
        is_small = keep.type.extents[3] <= _MOST_KEYS_FOR_BITS * q.type.extents[3]
        if has_gradients and is_small and keep.op.uniform_value is None:
            operands[KEEP] = through_bits(keep)
        meaning = op.results, op.scale, op.is_causal or is_causal, op.masked_rows
        stores_bias, split_keys = gathers_each_score(operands[BIAS]), SPLIT_KEYS * is_invariant
        tiled = FlashAttention(*meaning, tile, turned, stores_bias, split_keys)
        pairs = zip(elements(graph.apply(tiled, *operands)), turned, strict=True)
        return [permute_dims(x, TIME_MAJOR) if is_turned else x for x, is_turned in pairs]

    return simplify(computation, rule) if computation.has(Attention) else computation


def _is_worth_splitting(
    op: Attention, operands: Sequence[Value], has_gradients: bool, options: LoweringOptions
) -> bool:
    (_, heads, queries, _), (_, key_heads, keys, _) = (x.type.extents for x in operands[:2])
    drops = [operands[slot].op.uniform_value for slot in (KEEP, GAIN)] != [True, 1]
    # Only the kernels give the splits and the tiles equal bits.
    if op.results != FORWARD or drops or (options.is_batch_invariant and options.is_for_cpu):
        return False
    if queries < _FEWEST_QUERIES:
        return keys >= _FEWEST_KEYS
    return heads // key_heads * queries <= MOST_ROWS and keys >= _LONG_CACHE and not has_gradients


def _is_time_major(x: Value) -> bool:
    found = find_strides(x.graph.dag, x.node)
    return found is not None and 0 < found[2][1] < found[2][2]


def _in_order_of_source(x: Value) -> Value:
    """Store a map of a projection's heads, such as a rotary embedding, in that one's layout."""
    source = x
    for _ in range(_DEEPEST):
        if not source.op.is_elementwise:
            break
        whole = (each for each in source.operands if not each.op.is_broadcast)
        source = next(whole, source)
    if source is x or not _is_time_major(source):
        return x
    return permute_dims(materialize(permute_dims(x, TIME_MAJOR)), TIME_MAJOR)
