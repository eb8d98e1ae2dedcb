"""The ways in which a batch of scripts is compiled and run."""

import os
import random
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

from graphc.card import Card
from graphc.kernels.gemm import lowering as engines
from graphc.kernels.gemm import tiles
from graphc.kernels.gemm.ops import Engine
from graphc.loops import watchdog
from graphc.model import plan_cache
from graphc.runtime.host import HostContext
from tests.schedule.ways import BY_ROWS, WAYS, running_loops

# Rules that only large arrays would meet, and the thresholds at which small ones do.
_LOWERED = {
    "repeats": {"fusion.roots._LARGE": 16},
    "recycling": {"fusion.fuser._RECYCLED_BYTES": 16, "fusion.order._NEGLIGIBLE_BYTES": 0},
    "splits": {
        "kernels.reduce.split._BLOCK_LIMIT": 32,
        "kernels.reduce.split._LEAST_SPLIT": 8,
        "kernels.reduce.split._SERIAL_STEPS": 2,
    },
    "merges": {
        "kernels.sort.merge._SORTED_BY_A_BLOCK": 8,
        "kernels.sort.merge._MOST_WAYS": 3,
        "kernels.sort.family._MOST_MERGED": 0,
        "kernels.scatter.lowering._LONGEST_SERIAL_SUM": 4,
    },
    "padding": {"kernels.gemm.padding._LEAST_ELEMENTS": 4, "kernels.gemm.padding._LEAST_LENGTH": 2},
    "checkpoints": {"loops.checkpoint.LEAST_BYTES": 1},
    "statistics": {"kernels.reduce.statistics.LEAST_ELEMENTS": 8},
    "mixed orders": {
        "kernels.reduce.mixed_order._WIDTHS": range(2, 8193),
        "kernels.reduce.mixed_order._LEAST_BLOCKS": 1e-3,
    },
    "short attention": {"kernels.attention.tiles._MOST_PADDING": 99},
    "skinny": {"kernels.gemm.skinny.lowering._LEAST_WEIGHTS": 0},
    "streamed rows": {"kernels.gemm.skinny.tiles.RESIDENT_BYTES": 0},
    "split keys": {
        "kernels.attention.lowering._FEWEST_KEYS": 1,
        "kernels.attention.lowering._LONG_CACHE": 1,
    },
    "tall": {"kernels.gemm.lowering._LEAST_TALL": 2},
    "direct wgmma": {
        "kernels.gemm.tiles.DirectWgmmaTile.mainloop_cycles": lambda *_: 1,
        "kernels.gemm.tiles.DirectWgmmaTile.cycles": lambda *_: 1,
    },
    "3xFP16": {"kernels.gemm.float16._LEAST_SIZE": 2, "kernels.gemm.float16._LAUNCH_CYCLES": -1e9},
    "staged stores": {
        "kernels.staged_stores.LEAST_ELEMENTS": 1,
        "kernels.pointwise.transpose._LEAST_STAGED_COLUMNS": 2,
    },
    "buckets": {
        "spmd.shards._BUCKET_BYTES": 64,
        "spmd.weights._BUCKET_BYTES": (1, 1),
        "runtime.cuda.graph._LEAST_MEMCPY_BYTES": 8,
    },
    "routed rows": {"spmd.lookups._LEAST_ROUTED_BYTES": 1},
    "all-reduces": {"spmd.collectives._SMALL_BYTES": 0, "spmd.collectives._MOST_IN_A_ROW": 1},
    "in place": {"ops.subscript._LEAST_BYTES": 0, "ops.subscript._LEAST_RATIO": 1},
    "folding": {"passes.simplify._LARGEST_FOLDED": 4},
}
_CARDS = {
    "T4": Card.typical("sm_75"),
    "A100": Card.typical("sm_80"),
    "desktop": replace(Card.typical("sm_89", "GeForce"), has_watchdog=True),
}


@dataclass(frozen=True)
class Trial:
    sizes: dict[str, int] = field(default_factory=lambda: {"batch": 5, "n": 3})
    layout: str | None = None  # over several contexts: "pins", "data" or "hints"
    contexts: int = 1
    training: bool = True
    precision: str | None = None
    calls: int = 2  # which gives the emulator both of its orders of threads
    loops: bool = False  # whether the calls are one `program.loop`
    way: str | None = None  # of running scans
    engine: str | None = None  # for every product that it can compute
    lowered: tuple[str, ...] = ()
    card: str | None = None  # that `cpu` and the emulator plan for, in place of an H100
    dynamic: dict[str, int | None] | None = None  # the bounds of the sizes that are
    batch_invariant: bool = False
    fully_sharded: bool = False  # if the layout is "data"
    rows: tuple[int, ...] = ()  # of the batch, for each rank, if the contexts are processes

    @property
    def parallel(self):
        return ("data", "fully_sharded")[self.fully_sharded] if self.layout == "data" else None

    @staticmethod
    def drawn(rng, is_dynamic=False):
        layout = rng.choice([None, None, None, "pins", "data", "hints"])
        trial = Trial(
            sizes={
                "batch": rng.choice([0, 1, 2, 2, 3, 3, 5, 5, 8, 13]),
                "n": rng.choice([0, 1, 4, 7]),
            },
            layout=layout,
            contexts=rng.choice([2, 2, 3]) if layout else 1,
            training=rng.random() < 0.8,
            precision=rng.choice([None] * 12 + ["bfloat16", "bfloat16", "tf32", "fma"]),
            calls=rng.choice([2, 2, 3]),
            loops=rng.random() < 0.3,
            way=rng.choice([*WAYS, BY_ROWS, BY_ROWS, None, None]),
            engine=rng.choice([None, None, None, "MMA", "WGMMA", "DIRECT", "TALL"]),
            lowered=tuple(name for name in _LOWERED if rng.random() < 0.4),
            batch_invariant=rng.random() < 0.15,
            fully_sharded=layout == "data" and rng.random() < 0.5,
        )
        needs_hopper = trial.engine == "WGMMA" or trial.way == "cluster"
        card = random.Random(repr(trial)).choice([None, None, None, *_CARDS])
        trial = trial if needs_hopper else replace(trial, card=card)
        return trial.with_bounds(rng) if is_dynamic or rng.random() < 0.25 else trial

    def with_bounds(self, rng):
        """A size may be 0, 1, or its bound. One with no bound goes in a bucket."""
        names = rng.choice([["batch", "n"]] * 4 + [["batch"], ["n"], ["batch", "n", "steps"]])
        sizes = self.sizes | {"steps": self.calls}
        margins = {name: rng.choice([0, 0, 1, 2, 3, 6, 11, None]) for name in names}
        bounds = {x: None if n is None else max(sizes[x] + n, 1) for x, n in margins.items()}
        return replace(self, dynamic=bounds)

    def among_ranks(self, count, rng):
        """The rows fall to the ranks at random, so some have none."""
        owners = [rng.randrange(count) for _ in range(self.sizes["batch"])]
        rows = tuple(map(owners.count, range(count)))
        fully_sharded = rng.random() < 0.5
        return replace(self, layout="data", contexts=count, rows=rows, fully_sharded=fully_sharded)

    def simpler(self):
        """Trials that differ from this one by having one thing less."""
        changes = [
            {"layout": None, "contexts": 1, "rows": ()},
            {"precision": None},
            {"loops": False},
            {"way": None},
            {"engine": None},
            {"card": None},
            {"dynamic": None},
            {"batch_invariant": False},
            {"fully_sharded": False},
        ]
        changes += [{"lowered": tuple(x for x in self.lowered if x != y)} for y in self.lowered]
        return [other for each in changes if (other := replace(self, **each)) != self]

    @contextmanager
    def in_force(self):
        with ExitStack() as stack:
            for cached in (tiles.best_tile, tiles.best_padded_tile):  # from the patched model
                cached.cache_clear()
                stack.callback(cached.cache_clear)
            for name in self.lowered:
                for constant, value in _LOWERED[name].items():
                    stack.enter_context(mock.patch(f"graphc.{constant}", value))
            stack.enter_context(running_loops(self.way))
            stack.enter_context(_through_the_plan_cache())
            if self.card:
                stack.enter_context(mock.patch.object(HostContext, "card", _CARDS[self.card]))
                stack.enter_context(mock.patch.object(watchdog, "LONGEST_SECONDS", 2.5e-9))
            if self.engine:
                stack.enter_context(_preferring(Engine[self.engine]))
            yield


@contextmanager
def _through_the_plan_cache():
    """Every artifact is stored, and read back. Its key is new, since the compiler is patched."""

    def twice(stored):
        once(stored)
        return once(stored)

    once = plan_cache.StoredPlan.artifact
    with (
        mock.patch.dict(os.environ, {plan_cache.SWITCH: "1"}),
        mock.patch.object(plan_cache, "_VERSIONS", uuid.uuid4().hex),
        mock.patch.object(plan_cache.StoredPlan, "artifact", twice),
    ):
        yield


def _preferring(engine):
    def only(plain, precision, card, has_wgmma, *_):
        ways = list(offered(plain, precision, card, has_wgmma and engine is Engine.WGMMA))
        return [way for way in ways if way.engine is engine] or ways

    offered = engines._engines
    return mock.patch.object(engines, "_engines", only)
