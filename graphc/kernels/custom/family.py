"""The family of kernels from users' own templates."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from graphc.card import Card
from graphc.codegen import spelling, templates
from graphc.codegen.buffers import Buffers
from graphc.errors import Error, byte_count
from graphc.fusion.fusion import Fusion
from graphc.ir.types import as_count
from graphc.kernels.config import KernelConfig
from graphc.kernels.family import Family
from graphc.ops.custom import CustomKernel


class CustomFamily(Family):
    ops, needs_launch = (CustomKernel,), "one of its kernels needs a launch of its own"

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        op = fusion.leader
        assert isinstance(op, CustomKernel)
        (node,), own = fusion.group.members, op.definition
        types = [fusion.dag[operand].type for operand in fusion.dag.operands(node)]
        try:
            blocks = as_count(own.blocks(*types, **op.arguments), "blocks")
            nbytes = as_count(own.shared_bytes(*types, **op.arguments), "shared_bytes", least=0)
            if nbytes > card.shared_bytes:
                raise Error(f"a block has only {byte_count(card.shared_bytes)} of shared memory")
        except Error as error:
            raise fusion.dag[node].site.error(error) from None
        yield CustomConfig(own.name, blocks, own.threads, nbytes)


@dataclass(frozen=True)
class Argument:
    """An operand or the result, as a template sees it. It prints as its pointer."""

    pointer: str
    shape: tuple[int, ...]
    size: int
    type: str
    wide: str  # the type to compute in

    def __str__(self) -> str:
        return self.pointer


@dataclass(frozen=True)
class CustomConfig(KernelConfig):
    template = "custom/custom.cu.j2"

    name: str
    blocks: int
    block_threads: int
    block_bytes: int

    @property
    def shares_launches(self) -> bool:
        return False

    @property
    def threads(self) -> int:
        return self.block_threads

    @property
    def shared_bytes(self) -> int:
        return self.block_bytes

    @property
    def tiles(self) -> int:
        return self.blocks

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        (result,), op = fusion.group.members, fusion.anchor
        assert isinstance(op, CustomKernel)

        def argument(node: int) -> Argument:
            type_ = fusion.dag[node].type
            types = spelling.storage_type(type_.dtype), spelling.register_type(type_.dtype)
            # An empty operand has no buffer.
            pointer = buffers.get(node, f"static_cast<const {types[0]}*>(nullptr)")
            return Argument(pointer, type_.extents, type_.count, *types)

        operands = zip(op.definition.operands, fusion.dag.operands(result), strict=True)
        variables = {"out": argument(result), "blocks": self.blocks, "threads": self.threads}
        variables |= {name: argument(node) for name, node in operands} | op.arguments
        try:
            return {"body": templates.render_text(op.definition.source, variables)}
        except Error as error:
            raise fusion.dag[result].site.error(error) from None

    def __str__(self) -> str:
        return f"custom kernel {spelling.identifier(self.name)}"
