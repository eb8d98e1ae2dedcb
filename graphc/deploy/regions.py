"""One numbering of the memory of an artifact and of its transform, as the launcher expects it."""

from __future__ import annotations

from collections.abc import Callable

from graphc.artifact import Schedule, Use
from graphc.deploy.initializers import Struct, Symbol
from graphc.deploy.interface import Interface
from graphc.ir.state import FAULT_FLAG

# The first regions, as in templates/deploy/tables.h.
_SIZES, _FLAG, _SIGNAL, STOP_WORD, _LOG, _LOG_LENGTH, _SCRATCH, _FIRST_OPERAND = range(8)
_WORD_BYTES = 4


class RegionTable:
    """`numbers` has the new number of each of a schedule's regions. The two share their scratch."""

    def __init__(self, schedule: Schedule, interface: Interface, embed: Callable[[bytes], Symbol]):
        first_output = _FIRST_OPERAND + len(interface.inputs)
        first_param = first_output + len(interface.outputs)
        self._known = {(Use.SIZES, "sizes"): _SIZES, (Use.SCRATCH, "scratch"): _SCRATCH}
        self._known |= {(Use.INPUT, x): n for n, x in enumerate(interface.inputs, _FIRST_OPERAND)}
        self._known |= {(Use.STATE, x): n for n, x in enumerate(interface.params, first_param)}
        self._known[Use.STATE, FAULT_FLAG] = _FLAG
        self.structs = [
            _region("PINNED" if n in (_SIGNAL, STOP_WORD, _LOG) else "DEVICE", _WORD_BYTES)
            for n in range(_FIRST_OPERAND)
        ]
        self.structs += [_region("BOUND", 0) for _ in range(first_param - _FIRST_OPERAND)]
        self.structs += [_region("BOUND", 0) for _ in interface.params]
        self._embed = embed

        homes = [*range(first_output, first_param), *[_LOG, _LOG_LENGTH] * bool(interface.streamed)]
        outputs = [*zip(schedule.outputs, homes, strict=False)]
        outputs += [(signal, _SIGNAL) for signal in schedule.flags[1:]]
        self.numbers = {schedule: self._placed(schedule, {x.regions[0]: n for x, n in outputs})}
        if transform := schedule.transform:
            kept = zip(transform.outputs, schedule.transformed, strict=True)
            fixed = {x.regions[0]: self.numbers[schedule][region] for x, region in kept}
            self.numbers[transform] = self._placed(transform, fixed)

    def _placed(self, schedule: Schedule, fixed: dict[int | None, int]) -> list[int]:
        numbers = []
        for old, (use, key, _, nbytes) in enumerate(schedule.regions):
            number = fixed.get(old, self._known.get((use, key), len(self.structs)))
            if number == len(self.structs):
                self.structs.append(_region("DEVICE", nbytes))
            fields = self.structs[number].fields
            fields["bytes"] = max(fields["bytes"], nbytes)
            if use is Use.CONSTANTS and nbytes:
                fields["constants"] = self._embed(schedule.constants[old].tobytes())
            numbers.append(number)
        return numbers


def _region(place: str, nbytes: int) -> Struct:
    return Struct("Region", place=Symbol(place), bytes=nbytes)
