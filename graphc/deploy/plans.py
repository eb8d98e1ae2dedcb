"""An artifact, compiled for its card, as a `Plan` of templates/deploy/tables.h."""

from __future__ import annotations

from collections.abc import Callable

from graphc.artifact import Artifact, GlobalFunction, Schedule, TensorMap, controlled_loops
from graphc.card import Card
from graphc.deploy import cubins
from graphc.deploy.initializers import Struct, Symbol
from graphc.deploy.interface import Formulas, Interface
from graphc.deploy.regions import RegionTable
from graphc.deploy.steps import StepTable
from graphc.ir.dtypes import as_dtype
from graphc.runtime.cuda.conditional import FIRST_RELEASE, control_functions
from graphc.runtime.cuda.functions import BOX_ROWS, DATA_TYPES, ROW_BYTES


def plan_struct(
    artifact: Artifact,
    card: Card,
    interface: Interface,
    formulas: Formulas,
    embed: Callable[[bytes], Symbol],
) -> Struct:
    """`embed` puts bytes in the library, and names them."""
    schedules = [artifact, *filter(None, [artifact.transform])]
    has_while = any(any(controlled_loops(each.steps)) for each in schedules)
    functions = {x.name: x for each in schedules for x in each.functions_of(each.steps)}
    functions |= {x.name: x for x in control_functions() if has_while}
    modules, release = cubins.compiled(list(functions.values()), card.arch)
    release = max(release, FIRST_RELEASE) if has_while else release
    homes = {x.name: number for number, (_, own) in enumerate(modules) for x in own}
    regions, graphs = RegionTable(artifact, interface, embed), list[Struct]()
    sizes, params = formulas.of_table(artifact.sizes), list(interface.params)

    def steps_of(schedule: Schedule) -> list[Struct]:
        return StepTable(functions, regions.numbers[schedule], sizes, graphs).of(schedule.steps)

    transform = artifact.transform
    return Struct(
        "Plan",
        capability=card.capability,
        is_exact=card.arch.endswith("a"),
        oldest_driver=1000 * release.major + 10 * release.minor,
        shared_bytes=max((x.shared_bytes for x in functions.values()), default=0),
        multiprocessors=card.multiprocessors * any(x.is_cooperative for x in functions.values()),
        cubins=[Struct("Cubin", image=embed(image)) for image, _ in modules],
        functions=[_function(x, homes[name]) for name, x in functions.items()],
        regions=regions.structs,
        sizes=sizes,
        sources=list(map(params.index, transform.states if transform else ())),
        transform=steps_of(transform) if transform else [],
        steps=steps_of(artifact),
        graphs=graphs,
    )


def _function(function: GlobalFunction, cubin: int) -> Struct:
    same = "name blocks threads shared_bytes is_cooperative is_co_resident".split()
    fields = {name: getattr(function, name) for name in same}
    return Struct("Function", **fields, cubin=cubin, maps=list(map(_map, function.tensor_maps)))


def _map(described: TensorMap) -> Struct:
    size, box = as_dtype(described.dtype).itemsize, described.im2col
    return Struct(
        "TensorMap",
        argument=described.read,
        type=Symbol(DATA_TYPES[described.dtype]),
        rank=len(described.extents),
        offset=described.offset * size,
        extents=described.extents,
        strides=tuple(stride * size for stride in described.strides),
        box=(ROW_BYTES // size, BOX_ROWS, 1, 1),
        steps=(1, *(box.strides if box else (1, 1)), 1),
        **({"is_im2col": True, "lower": box.lower, "upper": box.upper} if box else {}),
    )
