"""The artifact: all that a call does, as plain data that can be stored. It imports no IR.

The runtime follows it and decides nothing. Contexts, regions and steps refer to each other by
their positions, and dtypes are names.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import Error

FORMAT = 7  # raise it with any change to the classes here, or to what they mean

MAIN_STREAM = 0  # a context's calls follow one another on this one
TRANSFER_STREAM = 1
STREAM_COUNT = 4
ALIGNMENT = 256  # of the regions that a call allocates, and of the buffers within them
POSITION_BYTES = 4  # of an iteration's number in a loop
SIZE_PITCH = 16  # bytes from one dynamic size to the next, so that each is an aligned buffer
ALL_GATHER, ALL_TO_ALL, RESPLIT = "all-gather", "all-to-all", "resplit"
RANK = "rank"  # the key of the region of constants that holds a context's own number


class ContextSpec(NamedTuple):
    """A context that was planned for. `arch` is nvcc's name for its GPU."""

    name: str
    arch: str


class Use(Enum):
    INPUT = "inputs"
    STATE = "state"
    TRANSFORMED = "transformed params"
    OUTPUT = "outputs"
    CONSTANTS = "constants"
    SIZES = "sizes"
    SCRATCH = "scratch"


class Region(NamedTuple):
    """A block of memory that each call supplies."""

    use: Use
    key: str
    context: int
    nbytes: int


class Span(NamedTuple):
    """A buffer: a range of bytes within a region."""

    region: int
    offset: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


class Binding(NamedTuple):
    """The regions that hold an input, a piece of state or an output: its shards, or its copies."""

    regions: tuple[int | None, ...]  # None for a shard that nothing touches
    contexts: tuple[int, ...]
    split: tuple[int, tuple[int, ...]] | None = None  # the axis, and each shard's size along it


class OutputType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]  # of the whole array


class SizeTable(NamedTuple):
    """How the host computes a call's dynamic sizes, as int64s, from the named ones.

    A row is an operation and its arguments: a name, a number, or the positions of earlier rows.
    """

    rows: tuple[tuple[Any, ...], ...] = ()
    results: tuple[int, ...] = ()

    def evaluate(self, named: Mapping[str, int]) -> tuple[int, ...]:
        values: list[int] = []
        for operation, *arguments in self.rows:
            if operation in ("name", "number"):
                values.append(named[arguments[0]] if operation == "name" else arguments[0])
            else:
                values.append(_OPERATIONS[operation](*map(values.__getitem__, arguments)))
        return tuple(map(values.__getitem__, self.results))


_OPERATIONS: dict[str, Callable[..., int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "positive_part": lambda size: max(size, 0),
    "is_positive": lambda size: int(size > 0),
    "loosened": operator.pos,
}


class Im2colBox(NamedTuple):
    """Where an image's windows begin, for TMA's im2col mode. Each pair is for width and height."""

    lower: tuple[int, ...]  # the first window's corner
    upper: tuple[int, ...]  # the last one's, from the image's last pixel
    strides: tuple[int, ...]


class TensorMap(NamedTuple):
    """A stack of matrices, as TMA is told of it. All counts are of elements."""

    name: str
    read: int  # its buffer's position among the arguments, which begin with the fusion's reads
    dtype: str
    offset: int
    extents: tuple[int, ...]  # the contiguous axis, the other, and one or two counts of matrices
    strides: tuple[int, ...]  # of all but the first
    im2col: Im2colBox | None = None  # then the extents are channels, width, height and batch


class GlobalFunction(NamedTuple):
    """A `__global__` function, and how to compile and launch it. It takes pointers, then maps."""

    name: str
    source: str  # which includes graphc's headers
    blocks: int
    threads: int
    cluster: int  # in blocks
    shared_bytes: int
    is_cooperative: bool  # all its blocks wait for each other, and so must be resident at once
    starts_early: bool  # it may be launched while the kernel before it runs, and waits for that
    argument_count: int  # of pointers
    tensor_maps: tuple[TensorMap, ...]
    effort: int  # a guess at the time that it takes to compile, in no unit
    has_user_code: bool
    is_co_resident: bool = False  # with kernels that need much shared memory


class Queue(NamedTuple):
    """One stream of one context."""

    context: int
    stream: int


@dataclass(frozen=True, eq=False)
class Step:
    """Work that follows the earlier steps of its queue, and the steps that it `waits` for."""

    queue: Queue
    waits: tuple[int, ...]
    reads: tuple[Span, ...]
    writes: tuple[Span, ...]


class Boundary(Step):
    """The start or the end of the call on a context. It stands for other calls' use of memory."""


@dataclass(frozen=True, eq=False)
class Transfer(Step):
    """A copy of `reads[0]`, on any context, to `writes[0]`.

    With `row_bytes`, only as many rows matter as `reads[1]`, an int32 on its own context, says.
    """

    label: str
    row_bytes: int = 0


class Message(NamedTuple):
    """The bytes of a buffer that go to a rank, or come from it."""

    peer: int
    offset: int
    nbytes: int


class Route(NamedTuple):
    """How one array travels in an exchange. Both ends' buffers are in the order of the ranks.

    Rank s sends rank d so many `unit`s of bytes: in an all-gather all its `sources[s]`; in an
    all-to-all `sources[s] * destinations[d]`; and in a resplit those of its range that are in d's.
    If it `is_ragged`, only the first units of each message matter, and each call counts them.
    """

    kind: str
    unit: int
    sources: tuple[int, ...]
    destinations: tuple[int, ...] = ()
    is_ragged: bool = False

    def sends(self, rank: int) -> list[Message]:
        if self.kind == ALL_GATHER:
            nbytes = self.unit * self.sources[rank]
            return [Message(peer, 0, nbytes) for peer in range(len(self.sources)) if nbytes]
        return self._messages(rank, self.sources, self.destinations)

    def receives(self, rank: int) -> list[Message]:
        return self._messages(rank, self.destinations, self.sources)

    def traffic(self, rank: int) -> tuple[int, int]:
        """Return the bytes that a rank sends to the others, and that it receives from them.

        Of a ragged route it is the average, since each unit goes to one rank only.
        """
        own, whole = self.sources[rank], sum(self.sources)
        if self.kind == ALL_GATHER:
            return self.unit * own * (len(self.sources) - 1), self.unit * (whole - own)
        wanted = self.destinations[rank]
        if self.kind == ALL_TO_ALL:
            sent, received = own * (sum(self.destinations) - wanted), wanted * (whole - own)
            share = len(self.sources) if self.is_ragged else 1
            return self.unit * sent // share, self.unit * received // share
        kept = sum(each.nbytes for each in self.sends(rank) if each.peer == rank)
        return self.unit * own - kept, self.unit * wanted - kept

    def _messages(self, rank: int, own: Sequence[int], others: Sequence[int]) -> list[Message]:
        if self.kind == RESPLIT:
            start = sum(own[:rank])
            ends = [min(max(x - start, 0), own[rank]) for x in itertools.accumulate(others)]
        else:
            scale = 1 if self.kind == ALL_GATHER else own[rank]
            ends = [scale * x for x in itertools.accumulate(others)]
        pairs = enumerate(itertools.pairwise([0, *(self.unit * x for x in ends)]))
        return [Message(peer, start, end - start) for peer, (start, end) in pairs if end > start]


@dataclass(frozen=True, eq=False)
class Exchange(Step):
    """A collective, which every rank comes to. Each of `reads` travels to one of `writes`.

    A ragged route stands alone. A further read has its int32 counts: to each rank, and from each.
    """

    routes: tuple[Route, ...]
    labels: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Launch(Step):
    """A kernel launch."""

    number: int  # among the launches, for tables that are kept beside the steps
    function: str
    arguments: tuple[Span, ...]


class Unrolled(NamedTuple):
    """The `steps` that make some `iterations` of a loop, and how many `times` they run."""

    times: int
    iterations: int
    steps: tuple[Launch | Replay, ...]


class StepCount(NamedTuple):
    """A loop's dynamic number of iterations. Each part then runs as many times as still fit."""

    size: Span
    skips_first: bool  # of the positions, since they count down
    odd_copies: tuple[tuple[Span, Span], ...]  # to and from, after an odd number


class LoopControl(NamedTuple):
    """How the device itself repeats a loop's one iteration, at most so many `times`."""

    goes_on: Span | None  # a bool that must hold before each iteration
    is_reverse: bool
    is_endless: bool  # then it also ends at an interrupt


@dataclass(frozen=True, eq=False)
class Replay(Step):
    """A replayed loop. Before each run of a part, its next `positions` are copied to `window`.

    With a `control` it has one part, and the device counts the position in `window`.
    """

    number: int  # among the replayed loops
    copies: tuple[tuple[Span, Span], ...]  # to and from, for the first carries
    positions: Span
    window: Span
    parts: tuple[Unrolled, ...]
    count: StepCount | None = None
    control: LoopControl | None = None

    @property
    def first_iteration(self) -> tuple[Launch | Replay, ...]:
        _, iterations, steps = self.parts[0]
        return steps[: len(steps) // iterations]


@dataclass(frozen=True, eq=False, repr=False)
class Schedule(ABC):
    """The steps and memory of a call: what an `Artifact` has in common with the plan it is from."""

    contexts: tuple[ContextSpec, ...]
    regions: tuple[Region, ...]
    steps: tuple[Step, ...]
    inputs: Mapping[str, Binding]
    states: Mapping[str, Binding]
    updated: tuple[str, ...]  # of the states
    outputs: tuple[Binding, ...]
    output_types: tuple[OutputType, ...]
    constants: Mapping[int, np.ndarray]  # the bytes of those regions
    faults: Mapping[int, str]  # the message for each code that the fault flag can take
    flags: tuple[Binding, ...]  # with faults, its copies: one goes with the results, one is polled
    # The work on params alone, which runs once they have changed, and its outputs' regions.
    transform: Schedule | None
    transformed: tuple[int, ...]
    sizes: SizeTable  # which each region of sizes holds

    @abstractmethod
    def function(self, name: str) -> GlobalFunction:
        """Return the function that a launch names."""

    def functions_of(self, steps: Iterable[Step]) -> list[GlobalFunction]:
        """Return the distinct functions that these steps launch."""
        return list(map(self.function, dict.fromkeys(x.function for x in launches_in(steps))))

    @property
    def launches(self) -> list[Launch]:
        """The kernel launches. Those of a replayed loop come once."""
        return list(launches_in(self.steps))

    @property
    def state_names(self) -> list[str]:
        """The state that a call reads, itself or through its transform."""
        return list({**(self.transform.states if self.transform else {}), **self.states})

    @property
    def transfers(self) -> list[Transfer]:
        """The copies from one context to another."""
        copies = (step for step in self.steps if isinstance(step, Transfer))
        return [step for step in copies if self.source_of(step) != step.queue.context]

    @property
    def exchanges(self) -> list[Exchange]:
        return [step for step in self.steps if isinstance(step, Exchange)]

    def source_of(self, transfer: Transfer) -> int:
        """Return the context that a transfer copies from."""
        return self.regions[transfer.reads[0].region].context

    def nbytes(self, context: int | None = None, use: Use | None = None) -> int:
        """Return the total size of the regions, or of those with this context and use."""
        return sum(
            region.nbytes
            for region in self.regions
            if context in (None, region.context) and use in (None, region.use)
        )


def is_launched(step: Step) -> bool:
    """Whether a device takes the step whole: it is a kernel, or a loop that the device controls."""
    return isinstance(step, Launch) or (isinstance(step, Replay) and step.control is not None)


def controlled_loops(steps: Iterable[Step]) -> Iterator[LoopControl]:
    for step in steps:
        if isinstance(step, Replay):
            yield from [step.control] if step.control else []
            yield from controlled_loops(step.first_iteration)


def launches_in(steps: Iterable[Step]) -> Iterator[Launch]:
    for step in steps:
        if isinstance(step, Launch):
            yield step
        elif isinstance(step, Replay):
            yield from launches_in(step.first_iteration)


@dataclass(frozen=True, eq=False, repr=False)
class Artifact(Schedule):
    """A schedule with the CUDA of its kernels, which is all that a GPU needs."""

    functions: Mapping[str, GlobalFunction]

    def function(self, name: str) -> GlobalFunction:
        return self.functions[name]

    @staticmethod
    def of_functions(functions: Mapping[str, GlobalFunction]) -> Artifact:
        """Return an artifact with no steps and no memory, for launches that are made by hand."""
        return Artifact(
            (), (), (), {}, {}, (), (), (), {}, {}, (), None, (), SizeTable(), functions
        )

    def to_data(self) -> tuple[dict[str, Any], bytes]:
        """Return the artifact as data that JSON can hold, and the bytes of its constants."""
        body, constants = self._packed()
        return {"format": FORMAT, "checksum": _checksum(body, constants), "body": body}, constants

    def _packed(self) -> tuple[dict[str, Any], bytes]:
        fields = vars(self) | {"constants": None, "transform": None}
        body = {key: _encoded(value) for key, value in fields.items()}
        constants = b"".join(self.constants[number].data for number in sorted(self.constants))
        if isinstance(self.transform, Artifact):
            body["transform"], more = self.transform._packed()
            constants += more
        return body, constants

    @staticmethod
    def _unpacked(body: Any, constants: np.ndarray) -> Artifact:
        fields = {key: _decoded(value) for key, value in body.items() if key != "transform"}
        sizes = {n: x.nbytes for n, x in enumerate(fields["regions"]) if x.use is Use.CONSTANTS}
        *arrays, rest = np.split(constants, np.cumsum([*sizes.values()], dtype=int))
        fields["constants"] = dict(zip(sizes, arrays, strict=True))
        return Artifact(
            **fields, transform=body["transform"] and Artifact._unpacked(body["transform"], rest)
        )

    @staticmethod
    def from_data(data: Any, constants: bytes) -> Artifact:
        """Return the artifact that `to_data` described. This builds no class of another module."""
        if not isinstance(data, dict) or "format" not in data:
            raise Error("this is not an artifact of graphc's: it names no format")
        if (found := data["format"]) != FORMAT:
            raise Error(f"the artifact has format {found!r}, and this graphc reads format {FORMAT}")
        try:
            if data["checksum"] != _checksum(data["body"], constants):
                raise Error("the artifact is damaged: it does not match its checksum")
            return Artifact._unpacked(data["body"], np.frombuffer(constants, np.uint8))
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise Error(f"the artifact is damaged: {error!r}") from None


_MEMORY = Region, Span, Binding, OutputType, SizeTable
_LOOPS = Unrolled, StepCount, LoopControl
_RECORDS = *_MEMORY, *_LOOPS, ContextSpec, Im2colBox, TensorMap, GlobalFunction, Queue, Route
_STEPS = Boundary, Transfer, Exchange, Launch, Replay
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Use, *_RECORDS, *_STEPS)}


def _encoded(value: Any) -> Any:
    """Return `value` in JSON's types. A record becomes an object that names its `kind`."""
    if isinstance(value, Use):
        return {"kind": "Use", "value": value.value}
    if isinstance(value, Mapping):
        return {"kind": "Mapping", "items": _encoded(tuple(value.items()))}
    if isinstance(value, _RECORDS + _STEPS):
        named = vars(value) if isinstance(value, Step) else value._asdict()
        return {"kind": type(value).__name__} | {key: _encoded(x) for key, x in named.items()}
    if isinstance(value, tuple):
        return list(map(_encoded, value))
    return value.item() if isinstance(value, np.generic) else value


def _decoded(data: Any) -> Any:
    if isinstance(data, dict):
        named = {key: _decoded(value) for key, value in data.items() if key != "kind"}
        return dict(named["items"]) if data["kind"] == "Mapping" else _KINDS[data["kind"]](**named)
    return tuple(map(_decoded, data)) if isinstance(data, list) else data


def _checksum(body: Any, constants: bytes) -> str:
    checksum = hashlib.sha256(json.dumps(body, sort_keys=True).encode())
    checksum.update(constants)
    return checksum.hexdigest()
