"""Models from transformers, unchanged, against eager PyTorch: results, gradients and training."""

import copy

import pytest
import torch

import graphc
from graphc import optim
from tests.conftest import GPU
from tests.torch_frontend.helpers import assert_close, compiled, place_of
from tests.torch_frontend.models import NAMES, model_and_inputs

pytestmark = pytest.mark.slow
STEPS, RATE = 5, 0.02
everywhere = pytest.mark.parametrize("on", ["cpu", GPU])


def history(model, run, inputs):
    """Train with SGD. Return the first gradients, the losses, the last state, and its logits."""
    sgd, losses, grads = torch.optim.SGD(model.parameters(), RATE), [], None
    model.train()
    for _ in range(STEPS):
        sgd.zero_grad()
        losses.append(run(**inputs)["loss"])
        losses[-1].backward()
        grads = grads or {
            name: x.grad for name, x in model.named_parameters() if x.grad is not None
        }
        sgd.step()
    model.eval()
    with torch.no_grad():
        return grads, losses, dict(model.state_dict()), run(**inputs)["logits"]


@everywhere
@pytest.mark.parametrize("name", NAMES)
@torch._dynamo.config.patch(allow_rnn=True)
def test_through_the_backend(name, on):
    model, inputs = model_and_inputs(name, place_of(on))
    twin = copy.deepcopy(model)
    for ours, theirs in zip(
        history(model, compiled(model, on), inputs), history(twin, twin, inputs), strict=True
    ):
        assert_close(ours, theirs)
    report = graphc.torch_report()
    assert report.in_graphc["addmm"] + report.in_graphc["mm"] > 0 and not report.in_pytorch


@everywhere
@pytest.mark.parametrize("name", NAMES)
def test_through_from_torch(name, on):
    model, inputs = model_and_inputs(name, place_of(on))
    g, twin = graphc.from_torch(model, (), inputs), copy.deepcopy(model)
    grads, losses, state, logits = history(twin, twin, inputs)
    assert {key: x.shape for key, x in g.params.items()} == {
        key: x.shape for key, x in state.items()
    }
    loss = g.outputs["loss"]
    ours = dict(zip(grads, graphc.grad(loss, [g[key] for key in grads]), strict=True))
    assert_close(graphc.compile(ours, on=on, training=True)(inputs), grads)
    g.restore(model.state_dict())  # that program has moved the running statistics
    step = graphc.compile(loss, updates=optim.SGD(RATE).minimize(loss), on=on)
    assert_close([step(inputs) for _ in range(STEPS)], losses)
    assert_close(graphc.compile(g.outputs["logits"], on=on)(inputs), logits)
    graphc.to_torch(g, model)
    assert_close(dict(model.state_dict()), state)
