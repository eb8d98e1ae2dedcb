"""Layers for which PyTorch has fused kernels, some of them only on CUDA."""

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import graphc
from tests.torch_frontend.helpers import assert_close, compiled, place_of


class Cells(nn.Module):
    def __init__(self, bias):
        super().__init__()
        # On CUDA, PyTorch itself cannot trace an LSTMCell without biases.
        self.gru, self.lstm = nn.GRUCell(4, 6, bias), nn.LSTMCell(6, 5)

    def forward(self, x):
        h = self.gru(x, self.gru(x))
        return torch.cat(self.lstm(h, self.lstm(h)), -1)


LAYERS = {
    "cells": lambda: Cells(bias=True),
    "a GRU without biases": lambda: Cells(bias=False),
    "weight norm": lambda: weight_norm(nn.Linear(4, 6)),
    "weight norm of a whole matrix": lambda: weight_norm(nn.Linear(4, 6), dim=None),
}


@pytest.fixture(params=LAYERS)
def layer_and_input(request, device):
    torch.manual_seed(0)
    return LAYERS[request.param]().to(place_of(device)), torch.randn(3, 4).to(place_of(device))


def test_through_the_backend(layer_and_input, device):
    layer, x = layer_and_input
    ours, theirs = (
        [y, *torch.autograd.grad(y.sin().sum(), list(layer.parameters()))]
        for y in (compiled(layer, device)(x), layer(x))
    )
    for pair in zip(ours, theirs, strict=True):
        assert_close(*pair)


@pytest.mark.slow
def test_through_from_torch(layer_and_input, device):
    layer, x = layer_and_input
    g = graphc.from_torch(layer, (x,))
    result = graphc.compile(g.outputs["output"], on=device)(dict.fromkeys(g.inputs, x))
    assert_close(result, layer(x))
