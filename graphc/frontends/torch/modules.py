"""`from_torch`: a module's two modes, as the branches of one graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from graphc.errors import Error
from graphc.frontends.torch import naming
from graphc.frontends.torch.exporting import exported
from graphc.frontends.torch.interpreter import Interpreter
from graphc.frontends.torch.report import Refusal, listing
from graphc.frontends.torch.stages import is_assertion, is_number
from graphc.frontends.torch.state import ModuleState, check_module
from graphc.frontends.torch.symbols import Symbols
from graphc.frontends.torch.table import TranslationOptions, name_of
from graphc.frontends.torch.tensors import as_dtype, check_plain, to_numpy, traced
from graphc.ir import dtypes
from graphc.ir.dims import Dim
from graphc.model.graph import Graph
from graphc.ops.cautions import Caution
from graphc.ops.core import Value
from graphc.ops.creation import is_training
from graphc.ops.passing import stop_gradient, where
from graphc.ops.random import uniform
from graphc.ops.tracking import track

_LACKS_GRADIENTS = (
    "the module uses a torch.autograd.Function, whose `backward` is not exported: its `forward` is"
    ' differentiated instead. torch.compile(..., backend="graphc") does use the `backward`'
)


def imported(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> Graph:
    check_module(module)
    if not isinstance(args, list | tuple):
        raise Error(
            f"args must be a tuple of forward's arguments, such as (x,), not {type(args).__name__}"
        )
    export = functools.partial(exported, module, args, kwargs, dynamic_shapes)
    try:
        exports = {False: export(False)}
    except Exception as error:  # the module's own code runs, and may raise anything
        raise Error(f"PyTorch cannot export {type(module).__name__}: {error}") from error
    problems = []
    try:
        exports[True] = export(True)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        problems.append(f"this runs as in evaluation, since exporting for training fails: {cause}")
    problems += [_LACKS_GRADIENTS] * any(each.lacks_gradients for each in exports.values())
    programs = {is_training: each.program for is_training, each in exports.items()}
    if True in programs and _text(programs[True]) == _text(programs[False]):
        del programs[True]
    arguments = list(naming.arguments_of(module, args, kwargs, dynamic_shapes))
    importer = _Importer(module, arguments, programs)
    importer.build()
    for problem, result in itertools.product(problems, importer.graph.outputs.values()):
        importer.graph.cautions.add(Caution(True, problem), result.node)
    return importer.graph


def _text(program: ExportedProgram) -> tuple[Any, ...]:
    constants = [
        to_numpy(x).tobytes() for x in program.constants.values() if isinstance(x, torch.Tensor)
    ]
    return program.graph_module.code, program.call_spec.out_spec, constants


class _Importer:
    def __init__(
        self,
        module: torch.nn.Module,
        arguments: Sequence[naming.ForwardArgument],
        programs: Mapping[bool, ExportedProgram],
    ) -> None:
        self.graph, self._module, self._arguments = Graph(), module, arguments
        self._programs, self._state = programs, ModuleState(self.graph, module, programs.values())
        self._refusals: list[Refusal] = []

    def build(self) -> None:
        """Translate each mode's program. A lone one serves both."""
        graph, programs = self.graph, self._programs
        if len(programs) == 1:
            graph.outputs = self._results(programs[False], None)
        else:
            training = is_training(graph)
            off, on = (
                self._results(programs[False], ~training),
                self._results(programs[True], training),
            )
            graph.outputs = on | off
            for name in on.keys() & off.keys():
                if on[name].type == off[name].type:
                    graph.outputs[name] = where(training, on[name], off[name])
        if self._refusals:
            refusals = listing(dict.fromkeys(self._refusals))
            raise Error(f"graphc cannot run these ops of {type(self._module).__name__}:{refusals}")

    def _results(self, program: ExportedProgram, is_active: Value | None) -> dict[str, Value]:
        graph, signature = self.graph, program.graph_signature
        placeholders = list(
            zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
        )
        given = [node for spec, node in placeholders if spec.kind is InputKind.USER_INPUT]
        arguments = dict(zip(given, self._arguments, strict=True))
        options = TranslationOptions(lambda shape, dtype: uniform(graph, shape, dtype=dtype), True)
        interpreter = Interpreter(graph, Symbols(graph, _named_sizes(arguments)), options)
        for spec, node in placeholders:
            if node in arguments and isinstance(traced(node), torch.Tensor):
                value = self._input(arguments[node].name, traced(node), interpreter.symbols)
            elif node.users and spec.kind not in (InputKind.USER_INPUT, InputKind.TOKEN):
                value = self._state.value_of(spec, program)
            else:
                continue
            # Through this choice, the gradient of the mode that is off is known to be zero.
            is_gated = is_active is not None and value.dtype in dtypes.FLOATS
            interpreter.values[node] = (
                where(is_active, value, stop_gradient(value)) if is_gated else value
            )
        for node in program.graph.nodes:
            is_size = is_number(node) and name_of(node.target) != "_local_scalar_dense"  # `item`
            is_op = node.op == "call_function" and not (is_size or is_assertion(node))
            if is_op and (refusal := interpreter.refusal(node)):
                self._refusals.append(refusal)
        return {} if self._refusals else self._outputs(program, interpreter)

    def _outputs(self, program: ExportedProgram, interpreter: Interpreter) -> dict[str, Value]:
        """Name the results. A program that computes one also gives the buffers their new values."""
        results, updates = [], []
        nodes = program.graph.output_node().args[0]
        for spec, node in zip(program.graph_signature.output_specs, nodes, strict=True):
            value = interpreter.value_of(node) if isinstance(node, fx.Node) else node
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(value)
            elif spec.kind is not OutputKind.USER_INPUT_MUTATION:
                updates.append((self._state.param(spec.target), stop_gradient(value)))
        outputs = {}
        for name, result in zip(
            naming.result_names(program.call_spec.out_spec), results, strict=True
        ):
            if isinstance(result, Value | Dim | int | float):
                outputs[name] = result if isinstance(result, Value) else self.graph.constant(result)
                for buffer, new in updates:
                    outputs[name] = track(outputs[name], buffer, new.astype(buffer.dtype), 1)
        return outputs

    def _input(self, name: str, tensor: torch.Tensor, symbols: Symbols) -> Value:
        check_plain(tensor)
        if name not in self.graph.inputs:
            self.graph.input(name, symbols.shape(tensor), as_dtype(tensor.dtype))
        return self.graph.inputs[name]


def _named_sizes(arguments: Mapping[fx.Node, naming.ForwardArgument]) -> dict[Any, Dim]:
    """Name each symbol as the user has. Otherwise the first on an axis 0 is `batch`."""
    names: dict[Any, str] = {}
    for node, argument in arguments.items():
        for axis, size in enumerate(getattr(traced(node), "shape", ())):
            for symbol in size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ():
                is_batch = axis == 0 and "batch" not in names.values()
                own = "batch" if is_batch else f"{argument.name}_{axis}"
                names.setdefault(symbol, argument.size_names.get(axis, own))
    return {symbol: Dim.named(name) for symbol, name in names.items()}
