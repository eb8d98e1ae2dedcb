"""The `networks` as PyTorch modules through `from_torch`, against the same in our own API."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

import graphc
from benchmarks import peers
from benchmarks.layers import GraphcLayers
from benchmarks.measure import GPU, Comparison, check, on_gpu, our_seconds
from benchmarks.networks import LEARNING_RATE, Network, inputs_like
from benchmarks.torch_layers import TorchLayers
from graphc import optim


class AsModule(nn.Module):
    """A network with the params that `graph` has now."""

    def __init__(self, network: Network, graph: graphc.Graph) -> None:
        super().__init__()
        self.network = network
        self.names = {name: name.replace(".", "_") for name in graph.params}
        for name, x in TorchLayers(graph, "cpu").params.items():
            if x.requires_grad:
                self.register_parameter(self.names[name], nn.Parameter(x))
            else:
                self.register_buffer(self.names[name], x)

    def forward(self, **inputs: Tensor) -> Tensor:
        layers = TorchLayers.of({name: getattr(self, own) for name, own in self.names.items()})
        return self.network.loss(layers, **inputs)


def both_programs(network: Network, trains: bool, on: Any) -> list[graphc.Program]:
    def program(loss: graphc.Value) -> graphc.Program:
        updates = optim.AdamW(LEARNING_RATE).minimize(loss) if trains else None
        return graphc.compile(loss, updates=updates, on=on, precision=network.precision)

    data = network.data()
    own = network.loss(GraphcLayers(), **inputs_like(graphc.Graph(), data))
    tensors = {name: peers.to_torch(x, "cpu") for name, x in data.items()}
    converted = graphc.from_torch(AsModule(network, own.graph), (), tensors)
    return [program(converted.outputs["output"]), program(own)]


def converted(network: Network, trains: bool) -> Comparison:
    def as_step(program: graphc.Program) -> Any:
        declared = program.graph.inputs
        inputs = on_gpu(
            {name: x.astype(declared[name].dtype) for name, x in network.data().items()}
        )
        return lambda: program(inputs)

    steps = list(map(as_step, both_programs(network, trains, GPU)))
    check(str(network), *([float(step()) for _ in range(4)] for step in steps), network.tolerance)
    ours, own = (our_seconds(step, 5) for step in steps)
    return Comparison(f"{type(network).__name__}, {network}", ours, {"our own API": own})
