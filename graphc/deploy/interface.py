"""What an export shows to its callers, whatever the card: its sizes, tensors and params."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphc.artifact import SizeTable
from graphc.deploy.initializers import Address, Struct, Symbol, identifiers, string_literal
from graphc.dynamic.layout import capacity_of
from graphc.ir import dims
from graphc.ir.dims import Size
from graphc.ir.types import TensorType
from graphc.passes.specialize import LOOP_STEPS, STEPS

_OPERATIONS = {
    "name": "NAME",
    "number": "NUMBER",
    "+": "SUM",
    "*": "PRODUCT",
    "//": "QUOTIENT",
    "positive_part": "POSITIVE_PART",
    "is_positive": "IS_POSITIVE",
    "loosened": "COPY",
}


class ExportedParam(NamedTuple):
    type: TensorType
    code: str  # safetensors' name for the dtype
    is_updated: bool
    starts_as_zeros: bool  # unless the file of weights has it


@dataclass(frozen=True)
class Interface:
    """Shapes here are in terms of the bounded sizes."""

    bounds: Mapping[str, int]
    inputs: Mapping[str, TensorType]
    outputs: Sequence[tuple[str, TensorType]]
    params: Mapping[str, ExportedParam]
    streamed: TensorType | None  # a row of the log, which follows the outputs, before its length
    misfits: Mapping[Size, str]  # sizes that are zero if a call's fit, each with its message

    def enums(self) -> dict[str, dict[str, str]]:
        """Return the header's constants by their kind, each with its description."""
        described = {
            "SIZE": [(_shown(name), f"up to {most}") for name, most in self.bounds.items()],
            "INPUT": [(name, _text_of(type_)) for name, type_ in self.inputs.items()],
            "OUTPUT": [(name, _text_of(type_)) for name, type_ in self.outputs],
        }
        return {
            kind: {
                identifier: f"{string_literal(name)}: {text}"
                for identifier, (name, text) in zip(
                    identifiers(x for x, _ in own), own, strict=True
                )
            }
            for kind, own in described.items()
        }

    def fields(self, formulas: Formulas) -> dict[str, Any]:
        """Return its part of a `Program` in templates/deploy/tables.h."""
        sizes = (Struct("graphc_size", name=_shown(x), bound=n) for x, n in self.bounds.items())
        about = Struct(
            "graphc_interface",
            size_count=len(self.bounds),
            input_count=len(self.inputs),
            output_count=len(self.outputs),
            param_count=len(self.params),
            sizes=Address(sizes),
            inputs=Address(_tensor(*each) for each in self.inputs.items()),
            outputs=Address(_tensor(*each) for each in self.outputs),
            params=Address(_tensor(name, x.type) for name, x in self.params.items()),
            streamed=Address([_tensor("streamed", self.streamed)] if self.streamed else []),
        )
        operands = *self.inputs.values(), *(type_ for _, type_ in self.outputs)
        return {
            "about": about,
            "shapes": [Struct("Shape", formulas=list(map(formulas.of, x.shape))) for x in operands],
            "conditions": [
                Struct("Condition", formula=formulas.of(size), message=message)
                for size, message in self.misfits.items()
            ],
            "params": [
                Struct(
                    "ParamUse",
                    code=x.code,
                    is_updated=x.is_updated,
                    starts_as_zeros=x.starts_as_zeros,
                )
                for x in self.params.values()
            ],
        }


class Formulas:
    """One table of all the sizes that the launcher computes, each once."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._rows = names, dict[tuple[Any, ...], int]()

    def of(self, size: Size) -> int:
        return dims.fold(size, self._row)

    def of_table(self, table: SizeTable) -> list[int]:
        own: list[int] = []
        for operation, *arguments in table.rows:
            is_leaf = operation in ("name", "number")
            own.append(self._row(operation, *(x if is_leaf else own[x] for x in arguments)))
        return [own[row] for row in table.results]

    def structs(self) -> list[Struct]:
        return [
            Struct("Formula", operation=Symbol(_OPERATIONS[operation]), a=rest[0], b=rest[-1])
            for operation, *rest in self._rows
        ]

    def _row(self, operation: str, *arguments: Any) -> int:
        own = (self._names.index(*arguments),) if operation == "name" else arguments
        return self._rows.setdefault((operation, *own), len(self._rows))


def _tensor(name: str, type_: TensorType) -> Struct:
    shape, itemsize = list(map(capacity_of, type_.shape)), type_.dtype.itemsize
    return Struct(
        "graphc_tensor",
        name=name,
        dtype=type_.dtype.name,
        itemsize=itemsize,
        bytes=itemsize * math.prod(shape),
        rank=len(shape),
        shape=Address(shape),
    )


def _shown(text: str) -> str:
    return text.replace(LOOP_STEPS, STEPS)


def _text_of(type_: TensorType) -> str:
    sizes = _shown(", ".join(map(dims.plain_text, type_.shape)))
    return f"{type_.dtype.name}[{string_literal(sizes)[1:-1]}]"
