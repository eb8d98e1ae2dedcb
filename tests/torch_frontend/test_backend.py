"""`torch.compile(..., backend="graphc")` in scripts that are otherwise unchanged."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphc
from graphc.model.runner import Runner
from tests.helpers import run_python
from tests.torch_frontend.helpers import assert_close, compiled, place_of


def randn(device, *shape, **options):
    return torch.randn(shape, device=place_of(device), **options)


def with_gradients(function, *inputs):
    results = function(*inputs)
    sources = [x for x in inputs if x.requires_grad]
    weights = torch.linspace(-1, 2, results.numel(), device=results.device).view(results.shape)
    return [results, *torch.autograd.grad((results * weights).sum(), sources)]


def assert_like_eager(function, *inputs, device="cpu", tolerance=1e-4, **options):
    ours = with_gradients(compiled(function, device, **options), *inputs)
    for pair in zip(ours, with_gradients(function, *inputs), strict=True):
        assert_close(*pair, tolerance)


def convnet():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, groups=2),
        nn.GroupNorm(2, 8),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 4),
    )


def test_the_backend_is_found_with_no_import():
    script = """
        import torch
        print(torch.compile(lambda x: x * 2 + 1, backend="graphc")(torch.ones(2)).tolist())
    """
    assert run_python(script=script).stdout == "[3.0, 3.0]\n"


def test_nothing_else_imports_torch():
    script = "import sys; from graphc import *; torch_report(); print('torch' in sys.modules)"
    assert run_python(script=script).stdout == "False\n"


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_accumulation_buffers_and_hooks(device, layout):
    model = convnet().to(place_of(device), memory_format=layout)
    batches = [randn(device, 4, 3, 8, 8).to(memory_format=layout) for _ in range(2)]

    def trained(model, run):
        seen = []
        model[0].weight.register_hook(lambda grad: seen.append(grad.clone()))
        model[4].register_forward_hook(lambda _, __, y: y * 2)
        for batch in batches:
            run(batch).square().mean().backward()
        return seen, [x.grad for x in model.parameters()], list(model.buffers())

    twin = copy.deepcopy(model)
    for pair in zip(trained(model, compiled(model, device)), trained(twin, twin), strict=True):
        assert_close(*pair)
    assert model[0].weight.grad.stride() == model[0].weight.stride()


def test_autocast_and_a_grad_scaler(device):
    place = place_of(device)
    model, x = (
        nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True).to(place),
        randn(device, 2, 8, 32),
    )

    def losses(model, run):
        sgd, scaler, found = (
            torch.optim.SGD(model.parameters(), 0.1),
            torch.amp.GradScaler(place, 2.0**24),
            [],
        )
        for _ in range(12):
            sgd.zero_grad()
            with torch.autocast(place, torch.float16):
                found.append((run(x) - x.flip(2)).square().mean())
            scaler.scale(found[-1]).backward()
            scaler.step(sgd)
            scaler.update()
        return found, scaler.get_scale()

    twin = copy.deepcopy(model)
    (ours, scale), (theirs, _) = losses(model, compiled(model, device)), losses(twin, twin)
    assert scale < 2.0**24 and ours[-1] < ours[0]  # some steps overflowed, and the others learned
    assert_close(ours[0], theirs[0], 2e-3)


def test_mutated_inputs(device):
    def update(x, y, cache, at):
        x.mul_(2)[1:].add_(y[:-1])
        y.copy_(x.flip(0))
        cache[at] = x
        return x.sum() + cache.sum()

    ours = [
        randn(device, 4),
        randn(device, 4),
        randn(device, 3, 4),
        torch.tensor([1], device=place_of(device)),
    ]
    theirs = copy.deepcopy(ours)
    assert_close([compiled(update, device)(*ours), *ours], [update(*theirs), *theirs])


def test_results_have_the_strides_and_the_aliases_of_eager_ones(device):
    def views(x):
        y = x.T * 2
        return y, y[1:, ::2], y[:1].expand(5, -1), x[0], x.clone(), x.clone(), x + 0

    x = randn(device, 4, 6)
    ours, theirs = compiled(views, device)(x), views(x)
    assert_close(ours, theirs, 0)
    assert [y.stride() for y in ours] == [y.stride() for y in theirs]

    def aliases(tensors):
        storages = [y.untyped_storage().data_ptr() for y in (x, *tensors)]
        return list(map(storages.index, storages))

    assert aliases(ours) == aliases(theirs)


VIEWS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[1:, ::2, 1:6],
    "misaligned": lambda x: x.view(-1)[1:],
    "expanded": lambda x: x[:, :1].expand(-1, 3, -1),
    "overlapping": lambda x: x.unfold(2, 3, 2),
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "empty": lambda x: x[:, :0],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_strided_inputs(device, view, dynamic):
    x = VIEWS[view](randn(device, 4, 6, 8)).requires_grad_()
    assert_like_eager(
        lambda x: x.sin() * x.sum(-1, keepdim=True), x, device=device, dynamic=dynamic
    )


def test_graph_breaks():
    def branchy(x):
        y = x.tanh()
        return y * 3 if y.sum() > 0 else y.exp()

    for sign in (1, -1):
        assert_like_eager(branchy, (sign * torch.rand(5)).requires_grad_())
    assert graphc.torch_report().graphs == 6


@pytest.mark.slow
def test_symbolic_sizes_share_a_plan(device, monkeypatch):
    loads, load = [], Runner._load
    monkeypatch.setattr(Runner, "_load", lambda *args: loads.append(1) or load(*args))
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True).to(place_of(device))

    def encoded(x):
        y = layer(x)[:, 1:] / x.shape[1] ** 0.5
        return (
            y.flatten(0, 1).mean(0)
            + y[:, -1].abs().mean() * torch.arange(x.shape[1], device=x.device).sum()
        )

    run = compiled(encoded, device, dynamic=True)
    for batch, time in (3, 7), (5, 11), (4, 6):
        x = randn(device, batch, time, 16, requires_grad=True)
        assert_close(with_gradients(run, x), with_gradients(encoded, x))
    assert len(loads) == graphc.torch_report().programs == 2


def test_numbers_that_change_between_calls(device):
    def scaled(x, factor, shift):
        return x * factor + shift

    run, x = compiled(scaled, device), randn(device, 3)
    for numbers in (2.0, 3), (0.5, -4), (0.25, 5), (-1.5, -6):
        assert_close(run(x, *numbers), scaled(x, *numbers))


def test_the_seed_decides_the_random_numbers(device):
    def noisy(x):
        return F.dropout(x, 0.25), torch.randn_like(x), torch.rand_like(x), torch.rand_like(x)

    run, x = compiled(noisy, device), torch.ones(20_000, device=place_of(device))
    torch.manual_seed(1)
    first, second = run(x), run(x)
    torch.manual_seed(1)
    assert_close(run(x), first, 0)
    assert not any(map(torch.equal, first, second)) and not torch.equal(*first[2:])
    moments = [float(each) for y in first[:3] for each in (y.mean(), y.var())]
    assert moments == pytest.approx([1, 1 / 3, 0, 1, 1 / 2, 1 / 12], abs=0.04)


@pytest.mark.parametrize("recomputes", [False, True])
def test_attention_drops_the_same_weights_in_its_gradient(device, recomputes):
    def attend(q, v):
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    function = (lambda *xs: checkpoint(attend, *xs, use_reentrant=False)) if recomputes else attend
    q, v = (
        randn(device, 1, 1, 16, 16),
        torch.eye(16, device=place_of(device))[None, None].requires_grad_(),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch itself replays the draw of the key
        weights, seed = compiled(function, device, fallback=recomputes)(q, v), torch.randn_like(v)
    assert 0.3 < (weights == 0).float().mean() < 0.7
    assert_close(torch.autograd.grad(weights, v, seed)[0], weights.mT @ seed)


@pytest.mark.parametrize("mask", ["causal", "boolean", "learned"])
def test_attention_stays_fused(device, mask):
    def attend(q, k, v, bias):
        own = {"boolean": bias > -1, "learned": bias}.get(mask)
        y = F.scaled_dot_product_attention(q, k, v, own, is_causal=own is None, enable_gqa=True)
        return y + bias.sum()

    shapes = (2, 4, 9, 8), (2, 2, 9, 8), (2, 2, 9, 8), (4, 9, 9)
    assert_like_eager(
        attend, *(randn(device, *x, requires_grad=True) for x in shapes), device=device
    )
    ops = graphc.torch_report().in_graphc
    assert (ops["graphc::attention"], ops["graphc::attention_backward"], ops["bmm"]) == (1, 1, 0)


def with_lacking_ops(x):
    return (torch.linalg.inv(x.tanh() + 4 * torch.eye(3, device=x.device)).T * x).i0().sin()


def test_ops_that_we_lack_run_in_pytorch_with_one_warning(device):
    with pytest.warns(UserWarning, match="run in PyTorch") as caught:
        x = randn(device, 3, 3, requires_grad=True)
        assert_like_eager(with_lacking_ops, x, device=device, fallback=True)
    (message,) = (str(each.message) for each in caught if "run in PyTorch" in str(each.message))
    report, line = graphc.torch_report(), with_lacking_ops.__code__.co_firstlineno + 1
    assert f"linalg_inv_ex, at {__file__}:{line}" in message and "special_i1" in message
    assert {"i0", "special_i1"} <= {each.op for each in report.in_pytorch}
    assert report.in_graphc["tanh"] and "i0, at" in repr(report)


def test_without_the_fallback_they_are_an_error():
    with pytest.raises(Exception, match=r"(?s)fallback is off.*linalg_inv_ex.*i0.*special_i1"):
        compiled(with_lacking_ops)(torch.randn(3, 3, requires_grad=True))


@pytest.mark.parametrize(
    ("options", "problem"),
    [({"fallbak": False}, "did you mean 'fallback'"), ({"on": "cuda:0"}, "is for CPU tensors")],
)
def test_bad_options(options, problem):
    with pytest.raises(Exception, match=problem):
        torch.compile(torch.sin, backend="graphc", options=options)(torch.ones(2))


def test_an_index_out_of_range_is_an_error():
    run = compiled(nn.Embedding(4, 2))
    with pytest.raises(graphc.Error, match="out of range"):
        run(torch.tensor([1, 4]))
    assert run(torch.tensor([1, 3])).shape == (2, 2)


def test_a_recurrent_layer_that_dynamo_is_allowed_to_trace():
    gru = nn.GRU(4, 4)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_like_eager(
            lambda x: gru(x)[0], torch.randn(3, 2, 4, requires_grad=True), fullgraph=True
        )


@pytest.mark.gpu
def test_work_keeps_the_order_of_the_current_stream_and_the_host_does_not_wait():
    run, x = compiled(lambda x: x * 2 + 1, "cuda"), torch.zeros(1 << 20, device="cuda")
    run(x), torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        y = run(x.fill_(3)) + 1
        x.zero_()
        assert not side.query()
    side.synchronize()
    assert y.unique().tolist() == [8]


@pytest.mark.gpu
def test_two_runs_give_the_same_bits():
    def gradients():
        torch.manual_seed(0)
        model = nn.Sequential(convnet(), nn.Dropout()).cuda()
        compiled(model, "cuda")(torch.randn(64, 3, 32, 32, device="cuda")).square().sum().backward()
        return [x.grad for x in model.parameters()]

    assert_close(gradients(), gradients(), 0)
