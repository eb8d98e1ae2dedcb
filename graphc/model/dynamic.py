"""`compile`'s `dynamic`: which named sizes share plans, and what each call of one needs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from graphc.dynamic.layout import capacity_of
from graphc.errors import Error, unknown
from graphc.ir import assumptions, dims
from graphc.ir.dag import Computation
from graphc.ir.site import user_line
from graphc.ir.types import Shape, TensorType, TupleType, as_count
from graphc.ops.custom import CustomKernel
from graphc.passes.specialize import LOOP_STEPS, STEPS, Repetition, Setting
from graphc.runtime.padding import Extents

_SMALLEST_BUCKET = 16


@dataclass(frozen=True)
class DynamicSizes:
    """The bound of each dynamic size. One that has none shares a plan with those in its bucket."""

    bounds: Mapping[str, int | None]
    steps: int | None = None  # the bound of `program.loop`'s steps

    @staticmethod
    def of(option: Any, computation: Computation, declared: Iterable[str]) -> DynamicSizes | None:
        """Check the option. `declared` are all the graph's named sizes."""
        if option is None or option is False:
            return None
        if isinstance(option, DynamicSizes):
            return option
        names, fixed = sorted(declared), _fixed_sizes(computation)
        if option is True:
            return DynamicSizes(dict.fromkeys(name for name in names if name not in fixed))
        if not isinstance(option, str | Mapping | list | tuple | set | frozenset):
            raise Error(
                f"dynamic takes True, names of sizes, or their bounds by name, not {option!r}"
            )
        bounds: dict[str, int | None] = {}
        for name in [option] if isinstance(option, str) else option:
            if str(name) not in (*names, STEPS):
                raise unknown("size", name, names)
            if (node := fixed.get(str(name))) is not None:
                raise Error(
                    f"the size {str(name)!r} cannot be dynamic, since a custom kernel would read"
                    f" its padding: {computation.dag[node].site}"
                )
            bound = option[name] if isinstance(option, Mapping) else None
            what = f"the bound of {str(name)!r}"
            bounds[str(name)] = None if bound is None else as_count(bound, what)
        if not bounds:
            return None
        steps = None if STEPS in names else bounds.pop(STEPS, None)
        return DynamicSizes(bounds, steps)

    def __str__(self) -> str:
        bounds = sorted(self.bounds.items())
        bounds += [(STEPS, self.steps)] if self.steps or not bounds else []
        return ", ".join(x if bound is None else f"{x} up to {bound}" for x, bound in bounds)

    def without(self, names: Iterable[str]) -> DynamicSizes:
        return replace(self, bounds={x: self.bounds[x] for x in self.bounds.keys() - set(names)})

    def covering(
        self, largest: Mapping[str, int], steps: int | None, computation: Computation
    ) -> DynamicSizes:
        """Add bounds for those sizes that are not dynamic yet and can be. The others must fit."""
        for name in largest.keys() & self.bounds.keys():
            _bound_of(name, largest[name], self.bounds[name])
        fixed = _fixed_sizes(computation)
        added = {name: max(size, 1) for name, size in largest.items() if name not in fixed}
        return DynamicSizes({**added, **self.bounds}, steps)

    def applied_to(self, setting: Setting) -> Setting:
        """Return the setting of the plan that serves these exact sizes, among others."""
        exact = {name: size for name, size in setting.sizes.items() if name not in self.bounds}
        dynamic = (item for item in setting.sizes.items() if item[0] not in exact)
        bounds = {name: _bound_of(name, size, self.bounds[name]) for name, size in dynamic}
        if repetition := setting.repetition:
            steps = _bound_of(STEPS, repetition.steps, self.steps)
            repetition = Repetition(steps, repetition.stacked, True)
        return replace(setting, sizes=exact, bounds=bounds, repetition=repetition)


def _bound_of(name: str, size: int, bound: int | None) -> int:
    if bound is None:
        return max(1 << (size - 1).bit_length(), _SMALLEST_BUCKET)
    if size > bound:
        raise Error(
            f"{user_line()}: the size {name!r} is {size}, but dynamic= bounds it by {bound}"
        )
    return bound


def _fixed_sizes(computation: Computation) -> dict[str, int]:
    """Find the named sizes that reach a custom kernel, each with such a node."""
    dag = computation.dag
    return {
        name: node
        for node in computation.live_nodes()
        if isinstance(dag[node].op, CustomKernel)
        for x in (node, *dag.operands(node))
        for size in dag[x].type.shape
        for name in dims.names_in(size)
    }


@dataclass(frozen=True)
class TrueSizes:
    """A call of a padded plan: its sizes, the inputs' padded extents and the outputs' true ones."""

    sizes: Mapping[str, int]
    inputs: Mapping[str, Extents]
    outputs: tuple[Extents, ...]

    @staticmethod
    def of(
        exact: Setting, padded: Setting, inputs: Mapping[str, Shape], outputs: Iterable[Shape]
    ) -> TrueSizes:
        sizes, named, repetition = dict(exact.sizes), padded.named_sizes, padded.repetition
        if exact.repetition:
            sizes[LOOP_STEPS] = exact.repetition.steps

        def dynamic_axes(shape: Shape, is_stacked: bool) -> dict[int, dims.Size]:
            own = [dims.substitute(size, named) for size in shape]
            steps = [repetition.count or 0] if repetition and is_stacked else []
            return {n: size for n, size in enumerate(steps + own) if not isinstance(size, int)}

        stacked = repetition.stacked if repetition else ()
        given = ((name, dynamic_axes(shape, name in stacked)) for name, shape in inputs.items())
        results = (dynamic_axes(shape, True) for shape in outputs)
        return TrueSizes(
            sizes,
            {name: {n: capacity_of(size) for n, size in axes.items()} for name, axes in given},
            tuple({n: dims.evaluate(size, sizes) for n, size in x.items()} for x in results),
        )

    def with_steps(self, stacked: Container[str]) -> TrueSizes:
        """Return it for several calls at once, which gives these inputs and all outputs an axis."""

        def moved(extents: Extents) -> Extents:
            return {axis + 1: extent for axis, extent in extents.items()}

        inputs = {name: moved(x) if name in stacked else x for name, x in self.inputs.items()}
        return TrueSizes(self.sizes, inputs, tuple(map(moved, self.outputs)))


class SizeCheck:
    """Raises what an exact plan would for sizes that do not fit, by inferring types again."""

    def __init__(self, computation: Computation) -> None:
        dag = self._dag = computation.dag
        distinct: dict[Any, int] = {}
        for node in computation.live_nodes():
            op, types = dag[node].op, tuple(dag[x].type for x in dag.operands(node))
            is_named = not all(isinstance(size, int) for x in types for size in x.shape)
            if is_named or next(op.named_sizes(), None) is not None:
                distinct.setdefault((op.text, types), node)
        self._nodes = list(distinct.values())

    def __call__(self, sizes: Mapping[str, int]) -> None:
        dag, known = self._dag, dict[TensorType, TensorType]()

        def bound(type_: TensorType) -> TensorType:
            if type_ not in known and not isinstance(type_, TupleType):
                shape = tuple(dims.evaluate(size, sizes) for size in type_.shape)
                known[type_] = TensorType(shape, type_.dtype)
            return known.get(type_, type_)

        for node in self._nodes:
            operands = [(dag[x].site.label, bound(dag[x].type)) for x in dag.operands(node)]
            try:
                bound(dag[node].type)
                dag[node].op.bound(sizes).infer(*(type_ for _, type_ in operands))
            except Error as error:
                raise dag[node].site.error(error, operands) from None

    def misfits(self, sizes: Mapping[str, dims.Size]) -> dict[dims.Size, str]:
        """Return the same checks for bounded `sizes`: formulas that must be zero, with messages."""
        dag, found = self._dag, dict[dims.Size, str]()

        def bound(type_: TensorType) -> TensorType:
            if isinstance(type_, TupleType):
                return type_
            return TensorType(tuple(dims.substitute(x, sizes) for x in type_.shape), type_.dtype)

        for node in self._nodes:
            op, type_, site, _ = dag[node]
            with assumptions.collected() as assumed:
                op.bound(sizes).infer(*(bound(dag[x].type) for x in dag.operands(node)))
                for size in bound(type_).shape:
                    assumptions.assume_at_most(0, size)
            for low, high, given in assumed:
                if (excess := dims.is_positive(given) * dims.is_positive(low - high)) != 0:
                    needs = f"{dims.plain_text(low)} must be at most {dims.plain_text(high)}"
                    found.setdefault(excess, f"{site}: the sizes do not fit: {needs}")
        return found
