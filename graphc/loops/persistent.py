"""A loop as one kernel: its body's fusions are stages, with a barrier after each."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from graphc.codegen import spelling, templates
from graphc.codegen.buffers import Buffers, Registers, label_of
from graphc.codegen.writer import index_type
from graphc.fusion.fusion import Fusion
from graphc.ir.types import TensorType
from graphc.kernels.config import KernelConfig
from graphc.kernels.source import DeviceFunction
from graphc.loops.op import COUNT, FIRST, STEP, LoopBody, Sliced, operands_and_results
from graphc.ops.creation import Input

_MOST_PEELED_FUSIONS = 4  # a copy of the first step doubles the code


class Scope(Enum):
    """Who works on a step. The values describe so many blocks."""

    BLOCK = "one block"  # whose buffers are all in shared memory
    CLUSTER = "a cluster of {} blocks"
    GRID = "a grid of {} blocks"
    MAIL = "a grid of {} blocks that mail each other the carry"  # templates/loops/mailbox.cuh


def mailbox_pitch(type_: TensorType) -> int:
    return -(-type_.count // 16) * 16


@dataclass(frozen=True)
class Staged:
    placed: DeviceFunction
    blocks: range  # it may wrap around

    @property
    def holds(self) -> bool:
        """Whether each block has one tile, so that its threads can keep what they load."""
        return len(self.blocks) == self.placed.config.tiles


@dataclass(frozen=True)
class _Pointer:
    type: str
    name: str
    start: str
    description: str
    moves: bool


@dataclass(frozen=True)
class _Parameter:
    type: str
    name: str
    argument: str


@dataclass(frozen=True)
class _Mailbox:
    type: str
    name: str
    words: str
    copies: str
    first: str


@dataclass(frozen=True, eq=False)
class PersistentConfig(KernelConfig):
    """`offsets` places what has no buffer outside: nodes, and carries as (key, which of two)."""

    template, header = "loops/persistent.cu.j2", "loops/persistent.cuh"
    expansion = 8
    body: LoopBody
    scope: Scope
    blocks: int
    stages: tuple[tuple[Staged, ...], ...]
    has_barriers: bool
    alternating: frozenset[str]
    offsets: Mapping[Hashable, int]
    own_bytes: int
    step_seconds: float
    reason: str = ""

    @property
    def fusions(self) -> list[DeviceFunction]:
        return [each.placed for stage in self.stages for each in stage]

    @property
    def headers(self) -> list[str]:
        return [
            self.header,
            *["loops/mailbox.cuh"] * bool(self.mailed),
            *(each.config.header for each in self.fusions),
        ]

    @property
    def shares_launches(self) -> bool:
        return False

    @property
    def is_persistent(self) -> bool:
        return True

    @property
    def is_grid_wide(self) -> bool:
        return self.scope in (Scope.GRID, Scope.MAIL)

    @property
    def mailed(self) -> dict[str, int]:
        """The carries that each block has two copies of, and the bytes of those."""
        carries = self.body.carries.items() if self.scope is Scope.MAIL else ()
        return {key: 2 * 4 * mailbox_pitch(x) for key, x in carries if key in self.alternating}

    @property
    def cluster(self) -> int:
        return self.blocks if self.scope is Scope.CLUSTER else 1

    @property
    def resident_blocks(self) -> int:
        return 1

    @property
    def tiles(self) -> int:
        return self.blocks

    @property
    def unrolling(self) -> int:
        """A tiny step is shorter than a load, which must therefore start several steps early."""
        return 4 if self.scope is Scope.BLOCK and len(self.fusions) == 1 else 1

    @property
    def workspace(self) -> int:
        return 0 if self.scope is Scope.BLOCK else self.own_bytes

    @property
    def stage_bytes(self) -> int:
        return -(-max(each.config.shared_bytes for each in self.fusions) // 16) * 16

    @property
    def shared_bytes(self) -> int:
        return self.stage_bytes + self.own_bytes - self.workspace + sum(self.mailed.values())

    def has_user_code(self, fusion: Fusion) -> bool:
        return any(each.config.has_user_code(each.fusion) for each in self.fusions)

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        return _LoopWriter(self, fusion, buffers).code()

    def details(self) -> list[str]:
        staged = ((n, each.placed) for n, stage in enumerate(self.stages) for each in stage)
        lines = (f"stage {n}, {', '.join(each.labels)}: {each.config}" for n, each in staged)
        return [f"because {self.reason}", *lines]

    def __str__(self) -> str:
        barriers = len(self.stages) * (self.has_barriers and not self.mailed)
        return (
            f"persistent loop of {self.body.steps_text},"
            f" on {self.scope.value.format(self.blocks)},"
            f" with {barriers or 'no'} barrier{'s' * (barriers > 1)} in a step"
        )


class _LoopWriter:
    def __init__(self, config: PersistentConfig, fusion: Fusion, buffers: Buffers) -> None:
        self.config, self.body, self.dag = config, config.body, config.body.computation.dag
        assert fusion.group.anchor is not None
        self.workspace = buffers[fusion.group.anchor]
        operands, results = operands_and_results(fusion.dag, fusion.group.members)
        self.operands = {key: buffers[node] for key, node in operands.items()}
        self.results = [buffers[node] for node in results]
        self.names: dict[int, str] = {}
        self.arguments: dict[int, str] = {}  # where they differ from the names
        self.pointers: list[_Pointer] = []
        self.mailboxes: dict[int, _Mailbox] = {}  # by the carry's next value
        self.taken = set(buffers.values())

    def code(self) -> dict[str, Any]:
        carries = self._name_carries()
        self._name_the_rest()
        registers = Registers(self.body.given(Input), self.body.given(Sliced))
        stages = [[self._fusion(each, registers) for each in stage] for stage in self.config.stages]
        return {
            "pointers": self.pointers,
            "mailboxes": list(self.mailboxes.values()),
            "held": registers.declarations,
            "stages": stages,
            "first_step": self.operands.get(FIRST),
            "count": self.operands.get(COUNT),
            "peels": bool(registers.declarations)
            and len(self.config.fusions) <= _MOST_PEELED_FUSIONS,
            **carries,
        }

    def _fresh(self, label: str, suffix: str) -> str:
        return spelling.unique_name(label, suffix, self.taken)

    def _own(self, key: Hashable, type_: TensorType) -> str:
        memory, offset = self.workspace, self.config.offsets[key]
        if self.config.scope is Scope.BLOCK:
            memory, offset = "gc::shared<char>()", offset + self.config.stage_bytes
        return f"gc::place<{spelling.storage_type(type_.dtype)}>({memory}, {offset}, {type_.count})"

    def _declare(self, label: str, suffix: str, start: str, type_: TensorType, moves: bool) -> str:
        name, storage = self._fresh(label, suffix), spelling.storage_type(type_.dtype)
        self.pointers.append(_Pointer(storage, name, start, str(type_), moves))
        return name

    def _name_carries(self) -> dict[str, Any]:
        body, entering, leaving, alternating = self.body, [], [], []
        results = dict(zip(body.returned, self.results, strict=False))
        for key, type_ in body.carries.items():
            if key in self.config.mailed:
                now = self._name_mailed(key, type_)
                leaving += [(results[key], now, type_.count)] if key in results else []
                continue
            is_own = (key, 0) in self.config.offsets
            places = [self._own((key, 0), type_) if is_own else results[key]]
            if moves := key in self.config.alternating:
                places = self._in_turn(places[0], self._own((key, 1), type_))
            names = [
                self._declare(key, suffix, start, type_, moves)
                for suffix, start in zip(("now", "next"), places, strict=False)
            ]
            alternating += [names] * moves
            entering += [(names[0], self.operands[key], type_.count)] * (
                places[0] != self.operands[key]
            )
            leaving += [(results[key], names[0], type_.count)] if is_own and key in results else []
            for nodes, name in ((body.leaves, names[0]), (body.computation.updates, names[-1])):
                self.names |= {nodes[key]: name} if key in nodes else {}
        return {"entering": entering, "leaving": leaving, "alternating": alternating}

    def _in_turn(self, home: str, spare: str) -> list[str]:
        if self.body.count is None:
            return self.body.in_turn(home, spare)
        return [f"steps % 2 ? {spare} : {home}", f"steps % 2 ? {home} : {spare}"]

    def _name_mailed(self, key: str, type_: TensorType) -> str:
        """Returns the expression for the carry's present value."""
        config, storage = self.config, spelling.storage_type(type_.dtype)
        earlier = itertools.islice(config.mailed.values(), len(self.mailboxes))
        old, new = self.body.leaves[key], self.body.computation.updates[key]
        box = self.mailboxes[new] = _Mailbox(
            f"gc::Mailbox<{storage}, {type_.count}>",
            self._fresh(key, "next"),
            f"gc::place<uint64_t>({self.workspace}, {config.offsets[key, 1]})",
            f"gc::place<{storage}>(gc::shared<char>(), {config.stage_bytes + sum(earlier)})",
            self.operands[key],
        )
        self.names |= {old: self._fresh(key, "now"), new: box.name}
        self.arguments[old] = f"{box.name}.now()"
        return self.arguments[old]

    def _parameter(self, node: int) -> _Parameter:
        name, storage = self.names[node], spelling.storage_type(self.dag[node].type.dtype)
        if node in self.mailboxes:
            return _Parameter(f"const {self.mailboxes[node].type}", name, name)
        # What any step writes is not const, or it would be read through the incoherent cache.
        const = "const " * isinstance(self.dag[node].op, Input)
        return _Parameter(f"{const}{storage}* __restrict__", name, self.arguments.get(node, name))

    def _name_the_rest(self) -> None:
        body, dag = self.body, self.dag
        whole = dict(zip(body.computation.outputs, self.results[len(body.returned) :], strict=True))
        for key, node in body.leaves.items():
            if key == STEP:
                self.names[node] = self._fresh(key, "now")
                self.arguments[node] = "&step" if FIRST in self.operands else "&position"
            elif isinstance(dag[node].op, Sliced):
                whole[node] = self.operands[key]
            elif node not in self.names:
                self.names[node], self.arguments[node] = self._fresh(key, "all"), self.operands[key]
        for node, array in whole.items():
            self.names[node] = self._fresh(label_of(dag, node), "slice")
            self.arguments[node] = f"{array} + position * int64_t({dag[node].type.count})"
        for node in (x for each in self.config.fusions for x in each.fusion.writes):
            if node not in self.names:
                label, type_ = label_of(dag, node), dag[node].type
                self.names[node] = self._declare(label, "now", self._own(node, type_), type_, False)

    def _fusion(self, staged: Staged, registers: Registers) -> dict[str, Any]:
        fusion, config = staged.placed.fusion, staged.placed.config
        buffers = Buffers(self.names, registers if staged.holds else None)
        loaded = {read.source for read in fusion.group.reads if read.visits}
        step = self.body.leaves.get(STEP)
        parameters = {
            self.names[node]: self._parameter(node)
            for node in fusion.reads + fusion.writes
            if node != step or node in loaded or fusion.anchor
        }
        code = config.code(fusion, buffers)
        return {
            "name": self._fresh(staged.placed.labels[0], "stage"),
            "description": str(config),
            "index": index_type(fusion),
            "parameters": list(parameters.values()),
            "text": templates.render(
                config.template, config=config, index=index_type(fusion), live={}, **code
            ),
            "tiles": config.tiles,
            "blocks": staged.blocks,
        }
