"""Exported libraries, called from C, against the same programs in Python. Their bits must agree."""

from __future__ import annotations

import statistics
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import graphc
from benchmarks import models
from benchmarks.measure import GPU, Comparison, on_gpu, our_seconds
from benchmarks.networks import Data, integers, normal
from examples import llama
from graphc.runtime.cuda import nvcc
from graphc.trees import leaves

_Case = tuple[graphc.Program, Data]


def _tiny() -> _Case:
    return graphc.compile(graphc.Graph().input("x", (1024,)) * 2 + 1, on=GPU), {"x": normal(1024)}


def _mnist() -> _Case:
    g = graphc.load(Path(__file__).parent.parent / "examples" / "mnist.yaml")
    return graphc.compile(g.outputs, on=GPU), {"image": 255 * np.abs(normal(128, 784))}


def _resnet50() -> _Case:
    from torchvision.models import resnet50

    weights = {name: x.numpy() for name, x in resnet50().state_dict().items()}
    weights = {name: x.astype(ml_dtypes.bfloat16) for name, x in weights.items()}
    images = normal(64, 224, 224, 3).astype(ml_dtypes.bfloat16)
    return models.resnet(GPU, weights, 64, 224), {"images": images}


def _minilm() -> _Case:
    from benchmarks.minilm import INPUTS, Encoder, imported, sentences

    states = imported(Encoder().eval())["states"]
    program = graphc.compile(states, dynamic={"batch": 32, "tokens": 256}, on=GPU)
    return program, {name: x.numpy() for name, x in zip(INPUTS, sentences(20, 100), strict=True)}


def _lstm() -> _Case:
    return models.lstm(GPU, 32, 256, 512), {"x": normal(32, 256, 512).astype(np.float16)}


def _llama() -> _Case:
    """Sample 64 tokens from a model in the shape of SmolLM2-135M."""
    model = llama.Llama(49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True)
    lengths = model.generation(graphc.Graph(), 1, 256, [], temperature=0.7, top_k=50)
    data = {"prompts": integers(49152, 1, 20), "lengths": np.int32([20]), "most": np.int32(64)}
    return graphc.compile(lengths, dynamic={"time": 256}, on=GPU), data


_MODELS = {x.__name__[1:]: x for x in (_tiny, _mnist, _resnet50, _minilm, _lstm, _llama)}


def deployed(model: str, calls: int) -> Comparison:
    program, data = _MODELS[model]()
    sizes, is_dynamic = (
        program.sizes_of({k: x.shape for k, x in data.items()}),
        model in ("minilm", "llama"),
    )
    with tempfile.TemporaryDirectory() as name:
        library, *_ = program.export(folder := Path(name), **({} if is_dynamic else sizes))
        source, binary = Path(__file__).with_suffix(".c"), folder / "deployed"
        linking = f"-I{folder}", f"-L{folder}", "-lmodel", "-lcuda", f"-Xlinker=-rpath={folder}"
        compiler = nvcc.installed()[0].path
        subprocess.run(
            [compiler, "-O2", "-cudart=none", source, *linking, "-o", binary], check=True
        )
        for number, key in enumerate(x for x in program.graph.inputs if x in data):
            (folder / str(number)).write_bytes(data[key].tobytes())
        inputs = on_gpu(data)
        if model == "llama":
            call = program.stream(inputs)
            expected = [np.asarray(call.results), np.array(list(call))]
        else:
            expected = list(map(np.asarray, leaves(program(inputs))))
        python = our_seconds(lambda: program(inputs), calls)
        command = [binary, *map(str, [calls, *(sizes.values() if is_dynamic else ())])]
        ready, _, *times = map(float, subprocess.check_output(command, cwd=folder).split())
        for number, x in enumerate(expected, len(data)):
            if not (folder / str(number)).read_bytes().startswith(x.tobytes()):
                raise AssertionError(f"{model}: operand {number} differs from the program's")
        case = f"{model}, {library.stat().st_size / 1e6:.2f} MB, ready in {ready * 1e3:.0f} ms"
    return Comparison(case, statistics.median(times), {"the program, in Python": python})
