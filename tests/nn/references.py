"""Convolutions and attention in plain NumPy, by their definitions."""

import itertools

import numpy as np


def _taps(weight, positions, stride, dilation):
    """Each tap's weights, and the slices of the padded image that it meets."""
    stride, dilation = (np.broadcast_to(x, len(positions)) for x in (stride, dilation))
    for tap in itertools.product(*map(range, weight.shape[2:])):
        axes = zip(tap, positions, stride, dilation, strict=True)
        yield (
            weight[..., *tap],
            (..., *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in axes)),
        )


def convolved(x, weight, stride=1, padding=0, dilation=1, groups=1):
    pairs = np.broadcast_to(
        np.array(padding).reshape(-1, 1) if np.ndim(padding) < 2 else padding, (x.ndim - 2, 2)
    )
    x = np.pad(x, [(0, 0), (0, 0), *pairs])
    spans = (np.array(weight.shape[2:]) - 1) * dilation + 1
    positions = (np.array(x.shape[2:]) - spans) // stride + 1
    y = 0
    for w, key in _taps(weight, positions, stride, dilation):
        seen = x[key].reshape(len(x), groups, -1, *positions)
        y = y + np.einsum("ngc...,goc->ngo...", seen, w.reshape(groups, -1, w.shape[1]))
    return y.reshape(len(x), -1, *positions)


def spread(x, weight, stride=1, padding=0, output_padding=0, dilation=1, groups=1):
    """The transposed convolution."""
    sizes = (np.array(x.shape[2:]) - 1) * stride + (np.array(weight.shape[2:]) - 1) * dilation + 1
    y = np.zeros((len(x), groups, weight.shape[1], *(sizes + output_padding)))
    for w, key in _taps(weight, x.shape[2:], stride, dilation):
        grouped = x.reshape(len(x), groups, -1, *x.shape[2:])
        y[key] += np.einsum("ngc...,gco->ngo...", grouped, w.reshape(groups, -1, w.shape[1]))
    y = y.reshape(len(x), -1, *y.shape[3:])
    cuts = zip(np.broadcast_to(padding, x.ndim - 2), y.shape[2:], strict=True)
    return y[..., *(slice(each, size - each) for each, size in cuts)]


def pooled(reduce, x, size, stride, pairs, fill):
    x = np.pad(x, [(0, 0), (0, 0), *pairs], constant_values=fill)
    axes = tuple(range(2, x.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(x, (size,) * len(axes), axes)
    return reduce(
        windows[:, :, *[slice(None, None, stride)] * len(axes)], tuple(range(-len(axes), 0))
    )


def attended(q, k, v, attn_mask=None, is_causal=False, lengths=None, scale=None, grad=None):
    """The output; or with `grad`, also the gradients of q, k and v."""
    group, scale = q.shape[1] // k.shape[1], q.shape[3] ** -0.5 if scale is None else scale
    q, k, v = q.astype("float64"), *(np.repeat(x.astype("float64"), group, 1) for x in (k, v))
    scores, keys = scale * q @ k.mT, np.arange(k.shape[2])
    if attn_mask is not None:
        scores += np.where(attn_mask, 0, -np.inf) if attn_mask.dtype == bool else attn_mask
    if is_causal:
        scores = np.where(keys <= np.arange(q.shape[2])[:, None], scores, -np.inf)
    if lengths is not None:
        scores = np.where(keys < np.reshape(lengths, (-1, 1, 1, 1)), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)
    if grad is None:
        return weights @ v
    grad = grad.astype("float64")
    slopes = scale * weights * (grad @ v.mT - (grad * (weights @ v)).sum(-1, keepdims=True))
    shared = (
        x.reshape(len(q), q.shape[1] // group, group, *x.shape[2:]).sum(2)
        for x in (slopes.mT @ q, weights.mT @ grad)
    )
    return weights @ v, slopes @ k, *shared
