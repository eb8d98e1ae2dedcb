"""`Program.export`: a program's interface, its artifacts and its weights, written to a folder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphc.artifact import Artifact
from graphc.card import Card
from graphc.deploy import library
from graphc.deploy.interface import ExportedParam, Interface
from graphc.errors import Error
from graphc.files import as_path, check_replaceable, replacing
from graphc.ir import dims
from graphc.ir.state import FAULT_FLAG
from graphc.ir.types import TensorType, as_count
from graphc.model import checkpoint
from graphc.model.graph import Graph
from graphc.model.runner import Runner
from graphc.model.signature import Signature
from graphc.model.store import Store
from graphc.model.tensor_file import CODES
from graphc.ops.core import Value
from graphc.passes.specialize import LOOP_STEPS, STEPS, Repetition, Setting
from graphc.schedule.cost import Target


def export(
    graph: Graph,
    runner: Runner,
    signature: Signature,
    outputs: Any,
    is_streaming: bool,
    folder: Any,
    name: Any,
    arch: Any,
    sizes: Mapping[str, int],
) -> list[Path]:
    folder, name = as_path(folder, "an export goes to a folder"), library.checked_name(name)
    if len(runner.targets) > 1:
        raise Error("only a program on one context can be exported: compile it for one")
    targets, sizes, repetition = _targets(runner, arch), dict(sizes), None
    if STEPS in sizes and STEPS not in signature.declared_sizes:
        if is_streaming:
            raise Error("a program that streams cannot be exported as a loop of calls")
        steps = as_count(sizes.pop(STEPS), "the number of steps")
        repetition = Repetition(steps, frozenset(signature.names))
    check_replaceable(weights := folder / f"{name}.safetensors")
    setting, artifacts = runner.exported(sizes, repetition, targets)
    with graph.store.lock:
        params = _params(graph.store, artifacts)
        interface = _interface(graph, signature, setting, outputs, is_streaming, params)
        cards = (target.card for target in targets)
        files = library.files_of(name, interface, dict(zip(cards, artifacts, strict=True)))
        saved = [key for key, param in params.items() if not param.starts_as_zeros]
        checkpoint.save(graph.store, weights, names=saved)
    for file, content in files.items():
        with replacing(folder / file) as scratch:
            scratch.write_bytes(content)
    return [*(folder / file for file in files), weights]


def _targets(runner: Runner, arch: Any) -> list[Target]:
    """Return a target for each card. The program's own keeps its plan, and so its bits."""
    (own,) = runner.targets
    own = own if own.speed.card else Target.of_card(own.name, own.card)
    if arch is None:
        return [own]
    if not (names := [arch] if isinstance(arch, str) else arch) or not isinstance(names, Sequence):
        raise Error(f"arch takes a name such as 'sm_90a', or a list of them, not {arch!r}")
    cards = dict.fromkeys(_card_named(name, own.card) for name in names)
    return [own if card == own.card else Target.of_card(own.name, card) for card in cards]


def _card_named(name: Any, own: Card) -> Card:
    arch, sign, count = str(name).partition("/")
    card = Card.typical(arch)
    card = own if card.arch == own.arch else card
    if sign and not (count.isascii() and count.isdigit() and 0 < int(count) <= 1024):
        raise Error(f"{name!r} should end in a number of multiprocessors, as in sm_90a/114")
    return replace(card, multiprocessors=int(count)) if sign else card


def _params(store: Store, artifacts: Sequence[Artifact]) -> dict[str, ExportedParam]:
    """Describe the state that the program uses. An empty cache need not be in the file."""
    used = {name for each in artifacts for name in each.state_names} - {FAULT_FLAG}
    updated = {name for each in artifacts for name in each.updated}
    params = {}
    for name, spec in store.variables.items():
        if name in used:
            if "\0" in name:
                raise Error(f"the param {name!r} cannot be exported: a zero ends a name in C")
            is_zero = not spec.persistent and not np.ravel(store.peek(name)).view(np.uint8).any()
            params[name] = ExportedParam(
                spec.type, CODES[spec.type.dtype], name in updated, is_zero
            )
    return params


def _interface(
    graph: Graph,
    signature: Signature,
    setting: Setting,
    outputs: Any,
    is_streaming: bool,
    params: Mapping[str, ExportedParam],
) -> Interface:
    named, repetition, bounds = setting.named_sizes, setting.repetition, dict(setting.bounds)
    steps = (repetition.count or repetition.steps,) if repetition else ()
    if repetition and repetition.is_dynamic:
        bounds[LOOP_STEPS] = repetition.steps

    def type_of(value: Value) -> TensorType:
        return TensorType((*steps, *(dims.substitute(x, named) for x in value.shape)), value.dtype)

    results = [(name or "output", type_of(value)) for name, value in _with_paths(outputs, "")]
    row, computation = None, signature.computation
    if is_streaming:
        log = computation.dag[computation.outputs[len(results)]].type
        row = TensorType(log.shape[1:], log.dtype)
    inputs = {name: type_of(x) for name, x in graph.inputs.items() if name in signature.names}
    misfits = signature.check_fit.misfits(named) if setting.bounds else {}
    return Interface(bounds, inputs, results, params, row, misfits)


def _with_paths(tree: Any, path: str) -> Iterator[tuple[str, Value]]:
    """Yield the leaves of a tree, each named by its keys and positions, as in "state.0"."""
    if isinstance(tree, Mapping | list | tuple):
        keys = getattr(tree, "_fields", range(len(tree)))
        for key, branch in (
            tree.items() if isinstance(tree, Mapping) else zip(keys, tree, strict=True)
        ):
            yield from _with_paths(branch, f"{path}.{key}" if path else str(key))
    elif tree is not None:
        yield path, tree
