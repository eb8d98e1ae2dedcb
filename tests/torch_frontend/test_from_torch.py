"""`from_torch` and `to_torch`."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import graphc
from graphc import optim
from tests.torch_frontend.helpers import assert_close


class Wrapped(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


def training_step(g, on="cpu", **options):
    loss = graphc.mean(graphc.square(g.outputs["output"] - 1))
    return graphc.compile(loss, updates=optim.SGD(0.1).minimize(loss), on=on, **options)


def train_eagerly(model, batches):
    sgd = torch.optim.SGD(model.train().parameters(), 0.1)
    for batch in batches:
        sgd.zero_grad()
        (model(batch) - 1).square().mean().backward()
        sgd.step()
    return dict(model.state_dict())


def normalized():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def test_inputs_and_results_are_named_and_in_order():
    class Model(nn.Module):
        def forward(self, x, pair, *more, scale=1, extra=None):
            return x * scale, None, [pair[0] + more[0], pair[1] * extra["gain"]]

    x = torch.ones(2)
    g = graphc.from_torch(
        Model(), (x, (2 * x, 3 * x), 4 * x), {"extra": {"gain": 5 * x}, "scale": 7}
    )
    assert list(g.inputs) == ["x", "pair_0", "pair_1", "more_0", "extra_gain"]
    results = graphc.compile(g.outputs, on="cpu")(
        {name: n * x for n, name in enumerate(g.inputs, 1)}
    )
    assert [(name, float(y[0])) for name, y in results.items()] == [
        ("output_0", 7),
        ("output_2_0", 6),
        ("output_2_1", 15),
    ]


def test_ties_frozen_params_and_buffers_survive(tmp_path):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)), nn.BatchNorm1d(4))
    model[1].weight = model[0].weight
    model[2].load_state_dict(model[3].state_dict())  # equal, and not tied
    model[2].bias.requires_grad_(False)
    twin, batches = copy.deepcopy(model), torch.randn(3, 5, 4)
    g = graphc.from_torch(model.eval(), (batches[0],))
    assert not model.training and set(g.params) == set(model.state_dict())
    training_step(g).loop(input=batches)
    assert_close(dict(g.params), expected := train_eagerly(twin, batches))
    graphc.to_torch(pickle.loads(pickle.dumps(g)), model)
    assert_close(dict(model.state_dict()), expected)
    assert model[1].weight is model[0].weight and model[4].num_batches_tracked == 3

    g.save(tmp_path / "state.safetensors")
    g.params["1.weight"] = np.zeros((4, 4))
    assert not g.params["0.weight"].any()
    g.restore(tmp_path / "state.safetensors")
    assert_close(dict(g.params), expected)
    g.restore({key: 2 * x for key, x in expected.items() if key != "0.weight"})
    assert_close(g.params["0.weight"], 2 * expected["0.weight"])


def test_one_graph_serves_both_modes(device):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training) + (10 if self.training else 20)

    x = torch.ones(1000)
    y = graphc.from_torch(Wrapped(forward), (x,)).outputs["output"]
    for training, expected in (False, [21]), (True, [10, 12]):
        assert np.unique(graphc.compile(y, on=device, training=training)(x=x)).tolist() == expected


def test_the_mode_that_is_off_costs_nothing():
    def kernels(p):
        model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(p), nn.Linear(64, 64))
        return len(training_step(graphc.from_torch(model, (torch.ones(32, 64),))).plan().kernels)

    assert kernels(0.5) <= kernels(0) + 1  # the random stream advances


def test_a_layer_that_is_kept_in_evaluation_mode_stays_so():
    model, x = normalized(), torch.randn(5, 4)
    model[1].eval()
    training_step(g := graphc.from_torch(model, (x,)))(input=x)
    assert not g.params["1.running_mean"].any() and not model[1].training


@pytest.mark.filterwarnings("error::UserWarning")
def test_no_grad_and_detach_stop_gradients():
    def forward(self, x):
        with torch.no_grad():
            target = self.a(x)
        return self.b(x) * target + self.a(x).detach() + self.b(x).detach()

    model, x = Wrapped(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), torch.randn(5, 4)
    with torch.no_grad():
        g = graphc.from_torch(model, (x,))
    training_step(g)(x=x)
    assert_close(dict(g.params), train_eagerly(model, [x]))


@pytest.mark.parametrize("shapes", [{"input": {0: Dim("batch")}}, ([Dim.DYNAMIC, None],)])
def test_dynamic_shapes_and_data_parallelism(shapes):
    model, batches = normalized(), [torch.randn(rows, 4) for rows in (6, 9)]
    g = graphc.from_torch(model, (batches[0],), dynamic_shapes=shapes)
    assert g.inputs["input"].shape == ("batch", 4)
    step = training_step(g, on="cpu/2", parallel="data")
    for batch in batches:
        step(input=batch)
    assert_close(dict(g.params), train_eagerly(model, batches))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.slow
def test_recurrent_layers_become_scans(kind, device):
    def forward(self, x):
        outputs, last = self.rnn(x)
        return torch.cat([outputs, last[1] if kind is nn.LSTM else last])

    model = Wrapped(forward, rnn=kind(4, 6, 2, bias=kind is not nn.GRU))
    g = graphc.from_torch(model, (x := torch.randn(40, 3, 4),))
    assert len(g.dag) < 600  # fewer than unrolling would make
    training_step(g, device)(x=x)
    assert_close(dict(g.params), train_eagerly(model, [x]))


def test_attention_stays_fused():
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    g = graphc.from_torch(model, (torch.randn(2, 16, 32),))
    sources = [kernel.source for kernel in training_step(g).plan().kernels]
    assert sum("attention" in source for source in sources) >= 2


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 2)

    def forward(self, x):
        return self.table(x)


def test_errors_and_profiles_name_the_users_line():
    g = graphc.from_torch(Lookup(), (torch.tensor([0]),))
    program, line = graphc.compile(g.outputs, on="cpu"), Lookup.forward.__code__.co_firstlineno + 1
    assert f"test_from_torch.py:{line}" in repr(graphc.profile(program, x=[3]))
    with pytest.raises(
        graphc.Error, match=f"test_from_torch.py:{line}: node 'table'.*out of range"
    ):
        program(x=[4])["output"].numpy()


def test_all_that_we_lack_is_listed():
    model = Wrapped(lambda _, x: torch.linalg.inv(x).i0() + torch.fft.rfft(x).abs().sum())
    with pytest.raises(graphc.Error, match=r"(?s)linalg_inv_ex, at .*from_torch.py.*i0.*_fft_r2c"):
        graphc.from_torch(model, (torch.eye(3),))


def test_a_module_that_exports_only_for_evaluation_warns_when_trained():
    g = graphc.from_torch(normalized(), (torch.ones(1, 4),))
    with pytest.warns(UserWarning, match="runs as in evaluation.*more than 1 value"):
        training_step(g)


def test_a_custom_backward_is_not_lost_in_silence():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, grad: -grad)

    model = Wrapped(lambda self, x: Reversed.apply(self.layer(x)), layer=nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="`backward` is not exported"):
        training_step(graphc.from_torch(model, (torch.ones(2),)))


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ((torch.sin, (torch.ones(1),)), "expected a torch.nn.Module"),
        ((nn.ReLU(), torch.ones(1)), "args must be a tuple"),
        ((nn.Linear(2, 2), (torch.ones(3),)), "cannot export Linear"),
        (
            (nn.Linear(2, 2, dtype=torch.cfloat), (torch.ones(2, dtype=torch.cfloat),)),
            "'weight'.*complex64",
        ),
    ],
)
def test_bad_arguments(arguments, problem):
    with pytest.raises(graphc.Error, match=problem):
        graphc.from_torch(*arguments)


def test_a_module_that_does_not_fit_is_left_as_it_was():
    g, other = graphc.from_torch(normalized(), (torch.ones(2, 4),)), normalized()
    other[3] = nn.Linear(8, 3)
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(graphc.Error, match=r"'3.weight' is \(2, 8\) in the graph, but \(3, 8\)"):
        graphc.to_torch(g, other)
    assert_close(dict(other.state_dict()), dict(before), 0)
