"""Turning scalar expressions into statements, each in the outermost loop that can hold it."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from graphc.codegen import spelling
from graphc.codegen.buffers import Buffers, label_of
from graphc.codegen.register_cache import RegisterCache
from graphc.codegen.spelling import Text, call, operator, register_type
from graphc.codegen.statements import (
    Assign,
    Declare,
    Define,
    Let,
    LoadVector,
    Statement,
    StoreVector,
)
from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.ir.index import Atom, Digit, Guard, Index, Lookup
from graphc.ir.scalar import (
    Call,
    Coordinate,
    Given,
    Holds,
    Literal,
    Load,
    Scalar,
    Shuffle,
    subexpressions,
    walk,
)
from graphc.ir.trace import Tracer
from graphc.ops.custom import CustomCall

ELEMENT = "i"  # counts the elements of one vector
_LEAST_ONE_HOT = 4096  # positions, so that few warps hold the one that matches
_LONGEST_INLINED = 56  # characters


class Level(IntEnum):
    """How often a statement runs."""

    ONCE = 0
    PER_VECTOR = 1
    PER_ELEMENT = 2


def vector_index(name: str, extent: int, width: int) -> Index:
    """The position of element `i` of the vector that starts at the variable `name`."""
    return Index.variable(name, extent, width) + Index.variable(ELEMENT, width)


def index_type(fusion: Fusion) -> str:
    """32 bits wherever they suffice, with room for the last tile to overhang."""
    largest = max(fusion.dag[node].type.count for node in fusion.reads + fusion.nodes)
    return "int" if largest < 2**30 else "int64_t"


class FusionTracer(Tracer):
    """Traces a fusion's members in order, each from the registers that hold the earlier ones."""

    def __init__(self, fusion: Fusion) -> None:
        super().__init__(fusion.dag, fusion.reads)
        self.to_store: dict[int, Scalar] = {}

    def define(self, member: int, value: Scalar, is_rounded: bool = False) -> None:
        dtype = self.dag[member].type.dtype
        self.known[member] = self.to_store[member] = value
        if is_rounded or dtype not in dtypes.HALVES or isinstance(value, Load):
            return
        # Every user sees the rounded value, in this kernel or another. A store rounds by itself.
        if not (isinstance(value, Call) and value.function == "cast"):
            self.known[member] = Call(dtype, "cast", (value,), takes_type=True)
            self.origins[self.known[member]] = member
        elif dtypes.widened(value.operands[0].dtype) == dtypes.FLOAT32:
            self.to_store[member] = value.operands[0]

    def define_maps(self, members: Iterable[int], offset: Index) -> None:
        for member in members:
            self.define(member, self.compute_at(member, offset))


@dataclass
class Kept:
    """A value that one loop leaves in registers for later ones."""

    text: Text
    words: int
    first: int
    last: int


class Writer:
    """Writes `roots`, and what they need, into one loop or several.

    With `steps`, the loops are unrolled for that many steps over the same elements, and
    what one has computed stays in registers for the next.
    """

    def __init__(
        self,
        fusion: Fusion,
        tracer: Tracer,
        buffers: Buffers,
        roots: Iterable[Scalar],
        steps: int | None = None,
    ) -> None:
        self.fusion, self.tracer, self.buffers, self.steps = fusion, tracer, buffers, steps
        self.uses = Counter(roots)
        self.uses.update(used for scalar in walk(self.uses) for used in subexpressions(scalar))
        self.index_type = index_type(fusion)
        self.loops: list[VectorLoop] = []
        self.invariants: dict[Scalar, Text] = {}
        self.kept: dict[Scalar, Kept] = {}
        self._numbers = itertools.count()

    def vector_loop(self, width: int, *loop_variables: str, is_once: bool = False) -> VectorLoop:
        """`is_once` if no thread visits more than one vector of a tile."""
        visits = () if is_once else None if self.steps is None else (self.steps,)
        self.loops.append(VectorLoop(self, width, frozenset(loop_variables), visits))
        return self.loops[-1]

    def fresh_name(self, node: int | None) -> str:
        dag, fusion = self.fusion.dag, self.fusion
        if node is None:
            label = "value"
        elif node in fusion.reads or (dag[node].site.name and node in fusion.group.members):
            label = label_of(dag, node)
        else:
            label = dag[node].op.name
        return f"{spelling.identifier(label)}_{next(self._numbers)}"

    def peak_kept_words(self) -> int:
        """The most registers that kept values take between two loops."""
        return max(
            sum(kept.words for kept in self.kept.values() if kept.first <= number < kept.last)
            for number in range(len(self.loops))
        )


class VectorLoop:
    """One loop over vectors of `width` elements: lists of statements for a template to place."""

    def __init__(
        self,
        writer: Writer,
        width: int,
        loop_variables: frozenset[str],
        visits: tuple[int, ...] | None,
    ) -> None:
        self.width = width
        self._cache = RegisterCache(writer.fusion, writer.buffers.registers, visits, width)
        self.early: list[Statement] | None = None
        self.setup: list[Statement] = []
        self.before: list[Statement] = []
        self.each: list[Statement] = []
        self.after: list[Statement] = []
        self.may_match: str | None = (
            None  # whether the vector has the one position that it tests for
        )
        self._writer, self._loop_variables = writer, loop_variables
        self._number = len(writer.loops)
        self._names: dict[Scalar, Text] = {}
        self._inlined: dict[Scalar, Text] = {}  # until their one user takes them

    def load_early(self) -> None:
        """Collect in `early` the loads that need no other value, to start before other work."""
        self.early = []

    def value(self, scalar: Scalar) -> Text:
        return self._text(scalar, Level.PER_ELEMENT)

    def offset(self, index: Index) -> str:
        return self._index(index, Level.PER_ELEMENT).code

    def locate(self, load: Load) -> tuple[str, ...]:
        """A load's address, and then its conditions."""
        address = self._address(self._writer.buffers[load.node], load.offset, Level.ONCE)
        return address, *(self._guard((each,), Level.ONCE).code for each in load.guard)

    def assign(self, target: str, value: Text) -> None:
        self.each.append(Assign(target, value.code))

    def element_of(self, vector: str) -> str:
        return f"{vector}[{ELEMENT if self.width > 1 else 0}]"

    def store(self, node: int, offset: Index, scalar: Scalar, pointer: str = "") -> None:
        """Stores follow all the loads of their vector, so they may overwrite what was loaded."""
        writer, value = self._writer, self.value(scalar)
        pointer = pointer or writer.buffers[node]
        held = self._cache.copy_of(node)
        if self.width == 1:
            self.after.append(Assign(f"{pointer}[{self.offset(offset)}]", value.code))
            self.after += [Assign(f"{held}[0]", value.code)] if held else []
            return
        name, dtype = writer.fresh_name(node), writer.fusion.dag[node].type.dtype
        self.before.append(Declare(register_type(dtype), name, width=self.width))
        self.assign(self.element_of(name), value)
        start = offset - Index.variable(ELEMENT, self.width)
        self.after.append(StoreVector(self._address(pointer, start, Level.PER_VECTOR), name))
        self.after += [StoreVector(held, name)] if held else []

    def _level(self, variables: frozenset[str]) -> Level:
        if ELEMENT in variables:
            return Level.PER_ELEMENT
        return Level.PER_VECTOR if variables & self._loop_variables else Level.ONCE

    def _add(self, level: Level, statement: Statement, of: Scalar | None = None) -> None:
        is_plain_load = isinstance(of, Load) and next(subexpressions(of), None) is None
        if self.early is not None and is_plain_load and level < Level.PER_ELEMENT:
            self.early.append(statement)
        else:
            (self.setup, self.before, self.each)[level].append(statement)

    def _text(self, root: Scalar, user_level: Level) -> Text:
        """Operands are written first, from a stack: a kernel's expression can be thousands deep."""
        if root in self._inlined:
            return self._inlined.pop(root)
        pending = [(root, user_level, False)]
        while True:
            scalar, user_level, has_operands = pending.pop()
            text = self._written(scalar, user_level) if has_operands else self._known(scalar)
            if text is None:
                pending.append((scalar, user_level, True))
                level = self._own_level(scalar)
                pending += [
                    (fusion, level, False) for fusion in reversed(list(subexpressions(scalar)))
                ]
            elif not pending:
                return text
            elif has_operands and self._known(scalar) is None:
                self._inlined[scalar] = text

    def _known(self, scalar: Scalar) -> Text | None:
        if isinstance(scalar, Literal):
            return spelling.literal(scalar.value, scalar.dtype)
        if isinstance(scalar, Given):
            return Text(self.element_of(scalar.name) if scalar.is_vector else scalar.name)
        return self._names.get(scalar) or self._writer.invariants.get(scalar) or self._kept(scalar)

    def _own_level(self, scalar: Scalar) -> Level:
        is_vector = isinstance(scalar, Load) and self._vector_start(scalar) is not None
        return self._level(scalar.variables - {ELEMENT} if is_vector else scalar.variables)

    def _written(self, scalar: Scalar, user_level: Level) -> Text:
        writer = self._writer
        if isinstance(scalar, Load) and (start := self._vector_start(scalar)) is not None:
            return self._load_vector(scalar, start)
        level = self._level(scalar.variables)
        text = self._spell(scalar, level)
        if self.may_match is None and (condition := self._may_match(scalar)):
            self.may_match, text = condition, operator("&&", Text("may_match"), text)
        is_inlined = (
            writer.uses[scalar] <= 1
            and (level == user_level or (self.width == 1 and level != Level.ONCE))
            and len(text.code) <= _LONGEST_INLINED
            and not isinstance(scalar, Load | Shuffle)
        )
        if is_inlined:
            return text
        name = writer.fresh_name(
            scalar.node if isinstance(scalar, Load) else writer.tracer.origins.get(scalar)
        )
        self._add(level, Let(register_type(scalar.dtype), name, text.code), scalar)
        return self._remember(scalar, level, Text(name))

    def _may_match(self, scalar: Scalar) -> str | None:
        """For a one-hot test of positions, the condition that few of a long row's vectors meet."""
        if self.width == 1 or not (isinstance(scalar, Call) and scalar.function == "=="):
            return None
        for position, wanted in itertools.permutations(scalar.operands):
            is_known = not wanted.variables & {ELEMENT} and (text := self._known(wanted))
            if isinstance(position, Coordinate) and is_known and text:
                start = position.index - Index.variable(ELEMENT, self.width)
                if ELEMENT not in start.variables and start.high >= _LEAST_ONE_HOT:
                    distance = operator("-", text, self._index(start, Level.PER_VECTOR))
                    return call("gc::within", distance, Text(str(self.width))).code
        return None

    def _remember(self, scalar: Scalar, level: Level, text: Text) -> Text:
        (self._writer.invariants if level == Level.ONCE else self._names)[scalar] = text
        return text

    def _kept(self, scalar: Scalar) -> Text | None:
        writer = self._writer
        if writer.steps is None or not self._is_worth_keeping(scalar):
            return None
        if scalar not in writer.kept:
            owner = next((loop for loop in writer.loops if scalar in loop._names), None)
            if owner is None:
                return None
            level = self._level(scalar.variables)
            extents = (writer.steps, self.width)[: 2 if level == Level.PER_ELEMENT else 1]
            name = owner._names[scalar].code.partition("[")[0] + "_kept"
            text = Text(f"{name}[step]" + f"[{ELEMENT}]" * (len(extents) - 1))
            owner._add(Level.ONCE, Declare(register_type(scalar.dtype), name, extents))
            owner._add(level, Assign(text.code, owner._names[scalar].code))
            words = (
                writer.steps * extents[-1] ** (len(extents) - 1) * -(-scalar.dtype.itemsize // 4)
            )
            writer.kept[scalar] = Kept(text, words, owner._number, self._number)
        writer.kept[scalar].last = self._number
        return writer.kept[scalar].text

    def _is_worth_keeping(self, scalar: Scalar) -> bool:
        """Whether it differs from step to step, and is more than a comparison of positions."""
        parts = (
            scalar.operands
            if isinstance(scalar, Call) and scalar.dtype == dtypes.BOOL
            else [scalar]
        )
        return any(
            x.variables & self._loop_variables and not isinstance(x, Coordinate) for x in parts
        )

    def _vector_start(self, load: Load) -> Index | None:
        """Where the vector starts, if the load's elements are adjacent and aligned."""
        start = load.offset - Index.variable(ELEMENT, self.width)
        is_uniform = ELEMENT not in start.variables | Holds(dtypes.BOOL, load.guard).variables
        is_aligned = start.is_multiple_of(self.width)
        if load.node in self._writer.fusion.stepped:
            is_aligned &= self._writer.fusion.dag[load.node].type.count % self.width == 0
        return start if self.width > 1 and is_uniform and is_aligned else None

    def _load_vector(self, load: Load, start: Index) -> Text:
        level = self._own_level(load)
        address = self._address(self._writer.buffers[load.node], start, level)
        condition = self._guard(load.guard, level).code if load.guard else None
        name = self._writer.fresh_name(load.node)
        if held := self._cache.fetch(load, address, self.width, level):
            self._add(level, Let("auto", name, held), load)
        else:
            self._add(level, LoadVector(name, self.width, address, condition), load)
        return self._remember(load, level, Text(self.element_of(name)))

    def _address(self, pointer: str, offset: Index, level: Level) -> str:
        return f"&{pointer}[{self._index(offset, level).code}]"

    def _spell(self, scalar: Scalar, level: Level) -> Text:
        match scalar:
            case Coordinate():
                return call(register_type(scalar.dtype), self._index(scalar.index, level))
            case Holds():
                return self._guard(scalar.guard, level)
            case Load():
                offset = self._index(scalar.offset, level).code
                text = Text(f"{self._writer.buffers[scalar.node]}[{offset}]")
                if held := self._cache.fetch(scalar, f"&{text.code}", 1, level):
                    return Text(f"{held}[0]")
                text = call("float", text) if scalar.dtype in dtypes.HALVES else text
                if not scalar.guard:
                    return text
                zero = spelling.literal(0, scalar.dtype)
                return operator("?", self._guard(scalar.guard, level), text, zero)
            case CustomCall():
                operands = [self._text(operand, level) for operand in scalar.operands]
                return call(self._define(scalar), *operands)
            case Call():
                operands = [self._text(operand, level) for operand in scalar.operands]
                if not scalar.function.isidentifier():
                    return operator(scalar.function, *operands)
                type_ = f"<{spelling.storage_type(scalar.dtype)}>" if scalar.takes_type else ""
                return call(f"gc::{scalar.function}{type_}", *operands)
        raise AssertionError(scalar)

    def _define(self, custom: CustomCall) -> str:
        name = self._writer.fresh_name(self._writer.tracer.origins[custom])
        type_ = register_type(custom.dtype)
        self.setup.append(Define(type_, name, custom.parameters, custom.function))
        return name

    def _guard(self, guard: Guard, level: Level) -> Text:
        tests = [
            call("gc::within", self._index(each.index, level), Text(str(each.extent)))
            for each in dict.fromkeys(guard)
        ]
        return functools.reduce(functools.partial(operator, "&&"), tests) if tests else Text("true")

    def _index(self, index: Index, level: Level) -> Text:
        terms = [(self._term(atom, abs(scale), level), scale < 0) for atom, scale in index.terms]
        if index.offset or not terms:
            terms.append((Text(str(abs(index.offset))), index.offset < 0))
        (total, is_negative), *rest = sorted(terms, key=lambda term: term[1])
        total = operator("-", total) if is_negative else total
        for term, is_negative in rest:
            total = operator("-" if is_negative else "+", total, term)
        return total

    def _term(self, atom: Atom, scale: int, level: Level) -> Text:
        steps: list[tuple[str, int | None]]
        if isinstance(atom, Lookup):
            text = self._text(atom.scalar, level)
            is_index = register_type(atom.scalar.dtype) == self._writer.index_type
            text, steps = text if is_index else call(self._writer.index_type, text), [("*", scale)]
        elif isinstance(atom, Digit):
            text = self._index(atom.base, level)
            steps = [("/", atom.divisor), ("%", atom.modulus), ("*", scale)]
        elif scale % atom.stride == 0:
            text, steps = Text(atom.name), [("*", scale // atom.stride)]
        else:
            text, steps = Text(atom.name), [("/", atom.stride), ("*", scale)]
        for symbol, number in steps:
            text = text if number in (1, None) else operator(symbol, text, Text(str(number)))
        return text


def reader_of(
    fusion: Fusion, buffers: Buffers, node: int, offset: Index, width: int, *variables: str
) -> VectorLoop:
    """Fills the vector `values` with a node's elements at `offset`, a function of `variables`."""
    tracer = FusionTracer(fusion)
    value = tracer.read_at(node, offset)
    loop = Writer(fusion, tracer, buffers, [value]).vector_loop(width, *variables)
    loop.assign(loop.element_of("values"), loop.value(value))
    return loop
