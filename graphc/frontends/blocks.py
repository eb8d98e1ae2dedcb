"""Blocks, `repeat` and `when`, expanded to plain declarations.

All of a model is expanded before any of it is built, so one that is too large is refused at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from graphc.errors import Error, unknown
from graphc.frontends.arguments import evaluated
from graphc.frontends.control import NESTING
from graphc.frontends.declarations import (
    SETTING_KEYS,
    Declaration,
    NestedNodes,
    as_flag,
    as_list,
    declarations_in,
    source_of,
)
from graphc.frontends.document import MOST_DEPTH, Section, shown
from graphc.ir.types import as_count
from graphc.ops.vocabulary import VOCABULARY

MOST_NODES = 100_000
MOST_VALUES = 2_000_000
MOST_LEVELS = 32  # of blocks and scans within each other

_REQUIRED = "required"
_REPEAT_KEYS = ("repeat", "each", "first", "last", "share")
_USE_KEYS = ("name", *SETTING_KEYS)
_RESERVED = ("op", "in", "when", *_REPEAT_KEYS, *_USE_KEYS)


@dataclass(frozen=True)
class BlockDefinition:
    """A reusable block of nodes, as a model file defines it under `blocks`."""

    body: NestedNodes
    defaults: Mapping[str, Any]

    @staticmethod
    def of(definition: Section) -> BlockDefinition:
        definition.check_known(("in", "args", "nodes", "out"))
        nodes = list(declarations_in(section := definition.section("nodes"), section.place))
        with definition.at("in", []) as names:
            inputs = _distinct_names(names)
            if taken := [name for name in inputs if name in section]:
                raise Error(f"the name {taken[0]!r} is taken, at {section.places[taken[0]]}")
        with definition.at("out", list(section)[-1:]) as names:
            if not (outputs := _distinct_names(names)):
                raise Error("a block needs nodes, or an operand as its result")
            if strays := [name for name in outputs if not source_of(name, {*inputs, *section})]:
                raise unknown("node", strays[0], [*inputs, *section])
        defaults = definition.section("args")
        for name, place in defaults.places.items():
            if name in _RESERVED:
                raise Error(f"{place}: every node has the key {name!r}, so no argument can")
        operands = (x for node in nodes for x in node.operands if isinstance(x, str))
        loose_ends = section.keys() - {source_of(name, section) for name in (*operands, *outputs)}
        return BlockDefinition(NestedNodes(nodes, inputs, outputs, loose_ends), defaults)


@dataclass(frozen=True)
class _Nesting:
    arguments: Mapping[str, Any]
    path: str = ""
    ops: tuple[str, ...] = ()  # the blocks and scans around it

    def within(self, declared: Declaration, arguments: Mapping[str, Any]) -> _Nesting:
        if len(self.ops) == MOST_LEVELS:
            raise Error(f"blocks and scans are nested more than {MOST_LEVELS} deep")
        return _Nesting(arguments, f"{self.path}{declared.name}.", (*self.ops, declared.op))

    @contextmanager
    def at(self, declared: Declaration) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise replace(declared.site, name=self.path + declared.name).error(error) from None


@dataclass
class Expander:
    blocks: Mapping[str, BlockDefinition] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)  # the model's, which all nodes see
    _nodes_left: int = MOST_NODES
    _values_left: int = MOST_VALUES

    def expanded(self, declarations: Iterable[Declaration]) -> list[Declaration]:
        return self._expanded(declarations, _Nesting(self.arguments))

    def filled(self, data: Any, arguments: Mapping[str, Any], depth: int = 0) -> Any:
        """Return `data` with each `$name` in it replaced by that argument's value."""
        self._values_left -= 1
        if self._values_left < 0:
            raise Error(f"the model has more than {MOST_VALUES:,} values, repetitions included")
        if depth > MOST_DEPTH:
            raise Error(f"its values are nested more than {MOST_DEPTH} deep")
        if isinstance(data, str):
            value = evaluated(data, arguments)
            return value if isinstance(value, str) else self.filled(value, {}, depth)
        if isinstance(data, list):
            return [self.filled(item, arguments, depth + 1) for item in data]
        if isinstance(data, dict):
            items = {key: self.filled(item, arguments, depth + 1) for key, item in data.items()}
            return data.holding(items) if isinstance(data, Section) else items
        return data

    def _expanded(self, declarations: Iterable[Declaration], level: _Nesting) -> list[Declaration]:
        expanded = []
        for declared in declarations:
            with level.at(declared):
                parts = self._repeated(self._with_values(declared, level.arguments), level)
            expanded += [part if part.body else self._with_body(part, level) for part in parts]
        return expanded

    def _with_values(self, declared: Declaration, arguments: Mapping[str, Any]) -> Declaration:
        options = {
            key: option if key == "nodes" else self.filled(option, arguments)  # those come later
            for key, option in declared.options.items()
        }
        op, operands = self.filled([declared.op, declared.operands], arguments)
        return replace(declared, op=op, operands=operands, options=options)

    def _repeated(self, declared: Declaration, level: _Nesting) -> list[Declaration]:
        """Unroll `repeat` into a chain `h.0`, `h.1` and so on, with `h` for the last results."""
        options, operands = dict(declared.options), list(declared.operands)
        count = as_count(options.get("repeat", 0), "repeat", least=0)
        self._nodes_left -= 1 + count
        if self._nodes_left < 0:
            raise Error(f"the model has more than {MOST_NODES:,} nodes, repetitions included")
        if "repeat" not in options:
            return [declared]
        how = {key: options.pop(key) for key in _REPEAT_KEYS if key in options}
        outputs, parts = self._outputs(declared, level), []
        if len(operands) < len(outputs):
            raise Error("to repeat, it needs an operand for each of its results")
        for number, varied in enumerate(_variations(declared.name, options, how)):
            name, own = f"{declared.name}.{number}", self.filled([operands, varied], {})
            parts.append(Declaration(name, declared.place, declared.op, *own))
            results = [f"{name}.{each}" for each in outputs] if len(outputs) > 1 else [name]
            operands[: len(results)] = results
        return [*parts, _passing_on(replace(declared, operands=operands), outputs)]

    def _with_body(self, declared: Declaration, level: _Nesting) -> Declaration:
        options = dict(declared.options)
        with level.at(declared):
            is_present = as_flag(options.pop("when", True), "when")
            declared = replace(declared, options=options)
            if not is_present:
                return _passing_on(declared, self._outputs(declared, level))
            inside: Mapping[str, Any]
            if block := self._block(declared.op, level):
                body, inside = block.body, self._arguments(declared, block)
            elif declared.op in NESTING.keys() - VOCABULARY.keys():
                if declared.operands:
                    keys = "`carry` and `xs`" if declared.op == "scan" else "keys of its own"
                    raise Error(f"a {declared.op} takes its operands under {keys}, not under `in`")
                nodes, inside = NESTING[declared.op].of(options).nodes, level.arguments
                body = NestedNodes(list(declarations_in(nodes, declared.place)))
            else:
                return declared
            level = level.within(declared, inside)
        return replace(declared, body=replace(body, nodes=self._expanded(body.nodes, level)))

    def _block(self, op: Any, level: _Nesting) -> BlockDefinition | None:
        """Return the block that `op` names, or None if it names a built-in op.

        A block hides the op of its name, except within itself, so no new op breaks a file.
        """
        if op is None:
            raise Error("every node needs an op")
        if not isinstance(op, str):
            raise Error(f"op must be a name, not {shown(op)}")
        is_built_in = op in VOCABULARY or op in NESTING
        if op == "scan" or (is_built_in and (op not in self.blocks or op in level.ops)):
            return None
        if op in level.ops:
            raise Error(f"a block cannot hold itself: {' -> '.join([*level.ops, op])}")
        if op not in self.blocks:
            raise unknown("op", op, [*self.blocks, *VOCABULARY, *NESTING])
        return self.blocks[op]

    def _outputs(self, declared: Declaration, level: _Nesting) -> Sequence[str]:
        block = self._block(declared.op, level)
        return block.body.outputs if block else ["result"]

    def _arguments(self, use: Declaration, block: BlockDefinition) -> dict[str, Any]:
        if len(use.operands) != len(inputs := block.body.inputs):
            takes = ", ".join(inputs) or "none"
            raise Error(f"it has {len(use.operands)} operands, but {use.op} takes {takes}")
        for key in use.options:
            if key not in block.defaults and key not in _USE_KEYS:
                raise unknown("key", key, [*block.defaults, *_USE_KEYS, "repeat", "when"])
        arguments = dict(self.arguments)
        for name, default in block.defaults.items():
            if name not in use.options and default == _REQUIRED:
                raise Error(f"{use.op} needs the argument {name!r}")
            is_given = name in use.options
            arguments[name] = use.options[name] if is_given else self.filled(default, arguments)
        return arguments


def _variations(
    name: str, options: Mapping[str, Any], how: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yield the options of each repetition, after `each`, `first`, `last` and `share`."""
    count, changes = how["repeat"], {key: how.get(key) or {} for key in ("each", "first", "last")}
    for key, change in changes.items():
        if not isinstance(change, Mapping):
            raise Error(f"{key} must have keys and values, not {shown(change)}")
    for key, values in changes["each"].items():
        if not isinstance(values, list) or len(values) != count:
            raise Error(f"each needs a list of {count} values for {key!r}, not {shown(values)}")
    is_shared = as_flag(how.get("share", False), "share")
    for number in range(count):
        varied = dict(options)
        if is_shared:
            varied.setdefault("name", name)
        elif "name" in varied:
            varied["name"] = f"{varied['name']}.{number}"
        varied |= {key: values[number] for key, values in changes["each"].items()}
        varied |= changes["first"] if number == 0 else {}
        yield varied | (changes["last"] if number == count - 1 else {})


def _passing_on(declared: Declaration, outputs: Sequence[str]) -> Declaration:
    """Return an identity node in place of `declared`: its results are its first operands."""
    if len(declared.operands) < len(outputs):
        raise Error("to be left out, it needs an operand to pass on for each of its results")
    body, operands = NestedNodes([], outputs, outputs), declared.operands[: len(outputs)]
    return Declaration(declared.name, declared.place, "identity", operands, {}, body)


def _distinct_names(given: Any) -> list[str]:
    names = as_list(given)
    if not all(isinstance(name, str) for name in names) or len({*names}) < len(names):
        raise Error(f"expected names, each once, not {shown(given)}")
    return names
