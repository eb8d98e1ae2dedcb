"""Plans on disk: the artifact of each, under a key of all that it was made from."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import networkx as nx
import numpy as np

from graphc.artifact import Artifact
from graphc.artifact_json import from_data, to_data
from graphc.codegen import templates
from graphc.errors import Error
from graphc.ir.dag import Computation
from graphc.passes.specialize import Setting
from graphc.runtime import cache, revision
from graphc.runtime.worker import Worker
from graphc.schedule.cost import Target
from graphc.schedule.plan import Plan

SWITCH = "GRAPHC_CACHE_PLANS"
_VERSIONS = sys.version, np.__version__, ml_dtypes.__version__, nx.__version__


class StoredPlan:
    """One plan's entries in the cache. `make` is called for what is not found there.

    The key leaves out where each node was written, so that editing other lines of a script, or
    restarting a notebook, does not plan again.
    """

    def __init__(
        self,
        computation: Computation,
        setting: Setting,
        targets: Sequence[Target],
        make: Callable[[], Plan],
    ) -> None:
        self._make = make
        sites = (computation.dag[node].site for node in computation.live_nodes())
        self._places = list(dict.fromkeys(site.place for site in sites))
        self._key = _key_of(computation, setting, targets) if _is_on() else None

    def artifact(self) -> Artifact:
        """Return the plan's artifact."""
        if (entry := self._read("artifact")) is None:
            # Rendering may import jinja2, which an interrupt would leave half done.
            artifact = Worker("rendering").shielded(self._make().to_artifact)
            self._write("artifact", lambda: self._packed(artifact))
            return artifact
        header, _, constants = entry.partition(b"\n")
        data, places = json.loads(header)
        artifact, moves = from_data(data, constants), dict(zip(places, self._places, strict=True))
        return dataclasses.replace(artifact, faults=_relocated(artifact.faults, moves))

    def predicted_seconds(self) -> float:
        """Return the time that the cost model predicts for a call. This renders no CUDA."""
        if (entry := self._read("seconds")) is not None:
            return float(entry)
        seconds = float(self._make().predicted_seconds)
        self._write("seconds", lambda: b"%r" % seconds)
        return seconds

    def _packed(self, artifact: Artifact) -> bytes:
        data, constants = to_data(artifact)
        return b"%b\n%b" % (json.dumps([data, self._places]).encode(), constants)

    def _read(self, part: str) -> bytes | None:
        return None if self._key is None else cache.read(cache.name_of([part, self._key]))

    def _write(self, part: str, content: Callable[[], bytes]) -> None:
        # Planning imports modules and reads templates, which may be newer than the key.
        if self._key is not None and _revision():
            cache.write({cache.name_of([part, self._key]): content()})


def _is_on() -> bool:
    if (text := os.environ.get(SWITCH) or "1") not in ("0", "1"):
        raise Error(f"{SWITCH} must be 0 or 1, not {text!r}")
    return text == "1"


def _revision() -> str | None:
    return revision.digest(templates.PACKAGE, templates.DIRECTORY)


def _key_of(computation: Computation, setting: Setting, targets: Sequence[Target]) -> str | None:
    """Return a digest of all that a plan depends on, or None if a part of that is unknown."""
    parts = [_revision(), _listing(computation, setting.sizes)]
    if None in parts:
        return None
    return cache.name_of([json.dumps([*parts, _VERSIONS, setting, targets], default=_as_json)])


def _listing(computation: Computation, sizes: Mapping[str, int]) -> list[Any] | None:
    """List the live nodes. Nodes, ops, sites and places are numbered as they first appear."""
    dag, rows = computation.dag, list[Any]()
    nodes, ops, sites, places = (dict[Any, int]() for _ in range(4))
    for node in computation.live_nodes():
        op, site, operands = dag[node].op, dag[node].site, dag.operands(node)
        if (fingerprint := op.fingerprint(sizes, *(dag[x].type for x in operands))) is None:
            return None
        seen = (nodes, node), (ops, op.text), (sites, site), (places, site.place)
        numbers = [table.setdefault(item, len(table)) for table, item in seen]
        label = site.operation, site.name, site.context
        rows.append([fingerprint, [nodes[x] for x in operands], numbers, label])
    updates = {name: nodes[node] for name, node in computation.updates.items()}
    return [rows, [nodes[node] for node in computation.outputs], updates]


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return sorted(value) if isinstance(value, frozenset) else repr(value)


def _relocated(faults: Mapping[int, str], moves: Mapping[str, str]) -> dict[int, str]:
    """Return the faults' messages, each of which begins with a place, with the new places."""

    def relocated(message: str) -> str:
        old = max((x for x in moves if message.startswith(f"{x}: ")), key=len, default="")
        return moves.get(old, "") + message.removeprefix(old)

    return {code: relocated(message) for code, message in faults.items()}
