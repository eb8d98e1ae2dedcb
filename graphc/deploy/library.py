"""The files of an export, but for its weights: the library, its header and an example."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphc.artifact import SIZE_PITCH, Artifact
from graphc.card import Card
from graphc.codegen import templates
from graphc.deploy.initializers import Struct, Symbol, initializer, string_literal
from graphc.deploy.interface import Formulas, Interface
from graphc.deploy.plans import plan_struct
from graphc.errors import Error
from graphc.passes.streaming import UNWRITTEN
from graphc.runtime import toolchain

_DRIVER = "libcuda.so.1"
_FLAGS = "-x", "c", "-std=gnu11", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-s"
# A C++ compiler would add its own libraries. Before glibc 2.34, dlopen has one to itself.
_LIBRARIES = "-nodefaultlibs", "-Wl,--as-needed,-Bsymbolic", "-ldl", "-lc", "-lgcc"


def checked_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise Error(
            f"{name!r} cannot name an export, since its C functions begin with the name: give a"
            " letter, and then up to 63 letters, digits and underscores, all in ASCII"
        )
    return name


def files_of(name: str, interface: Interface, plans: Mapping[Card, Artifact]) -> dict[str, bytes]:
    """Return each file's content by its name."""
    cards = sorted(plans, key=lambda card: (card.capability, card.multiprocessors), reverse=True)
    archs = [f"{card.arch}/{card.multiprocessors}" for card in cards]
    formulas, blobs = Formulas(list(interface.bounds)), dict[bytes, Symbol]()

    def embed(content: bytes) -> Symbol:
        return blobs.setdefault(content, Symbol(f"blob{len(blobs)}"))

    faults = {code: text for each in plans.values() for code, text in each.faults.items()}
    program = Struct(
        "Program",
        **interface.fields(formulas),
        archs=", ".join(archs),
        size_pitch=SIZE_PITCH,
        unwritten=UNWRITTEN,
        faults=[Struct("Fault", code=code, message=text) for code, text in faults.items()],
        plans=[plan_struct(plans[card], card, interface, formulas, embed) for card in cards],
        formulas=formulas.structs(),
    )
    header = templates.render("deploy/api.h.j2", name=name, archs=archs, enums=interface.enums())
    source = templates.render(
        "deploy/library.c.j2",
        name=name,
        driver=string_literal(_DRIVER),
        blobs=blobs.values(),
        program=initializer(program),
    )
    sources: dict[str, bytes] = {symbol: content for content, symbol in blobs.items()}
    sources |= {"api.h": header.encode(), "library.c": source.encode()}
    return {
        f"lib{name}.so": _linked(f"lib{name}.so", sources),
        f"{name}.h": header.encode(),
        "main.c": templates.render("deploy/main.c.j2", name=name).encode(),
    }


def _linked(soname: str, sources: Mapping[str, bytes]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in sources.items():
            Path(folder, name).write_bytes(content)
        includes, output = (f"-I{folder}", f"-I{templates.DIRECTORY}/deploy"), Path(folder, "out")
        linking = *_LIBRARIES, f"-Wl,-soname,{soname}", "-o", output
        toolchain.run(
            toolchain.host_compiler(), *_FLAGS, *includes, f"{folder}/library.c", *linking
        )
        return output.read_bytes()
