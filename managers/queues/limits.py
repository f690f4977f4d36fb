"""A queue's limits. A request outside them is refused, never trimmed."""

import re
from dataclasses import dataclass

from managers.queues.files import Queue
from managers.queues.values import Value
from managers.units import clock, parse_duration, parse_size

KEYS = ("cores_min", "cores_max", "run_time_max", "memory_max")


class Incomplete(ValueError):
    """The queue is in order, but a request must say more than this one does."""


@dataclass(frozen=True)
class Limits:
    queue: Queue
    cores_min: int | None
    cores_max: int | None
    seconds: float | None
    memory: int | None
    """Bytes; None also for a bare number whose unit nothing tells."""

    @classmethod
    def of(cls, queue: Queue, memory_unit: str | None = None, pair_unit: int = 1) -> "Limits":
        """`memory_unit` is what the queue's template prints after `memory_max`; `pair_unit` is its manager's."""
        least, most, time, memory = map(queue.setting, KEYS)
        if least and most and least.whole() > most.whole():
            raise least.mistake(f"{least.whole()} is more than cores_max, {most.whole()}.")
        seconds, size = time and _seconds(time, pair_unit), memory and _bytes(memory, memory_unit)
        return cls(queue, least and least.whole(), most and most.whole(), seconds, size)

    def check(self, workers: int, cpus: int, seconds: float | None, memory_each: int | None) -> None:
        cores = f"{workers * cpus} core{'s' * (workers * cpus != 1)} ({workers} x {cpus} for each worker)"
        if self.cores_max is not None and workers * cpus > self.cores_max:
            raise self._refusal("cores_max", f"{cores} is more than the {self.cores_max}")
        if self.cores_min is not None and workers * cpus < self.cores_min:
            raise self._refusal("cores_min", f"{cores} is less than the {self.cores_min}", "requires")
        if seconds and self.seconds and seconds > self.seconds:
            raise self._refusal("run_time_max", f"a time of {clock(seconds)} is more than the {clock(self.seconds)}")
        if memory_each and (limit := self.queue.setting("memory_max")):
            if self.memory is None:
                raise limit.mistake(f"memory= cannot be checked against {limit.text()}. Add a unit, such as M or G.")
            if workers * memory_each > self.memory:
                asked = f"{gibibytes(workers * memory_each)} ({workers} x {gibibytes(memory_each)} for each worker)"
                raise self._refusal("memory_max", f"{asked} is more than the {gibibytes(self.memory)}")

    def _refusal(self, key: str, comparison: str, verb: str = "allows") -> ValueError:
        value = self.queue.settings[key]
        text = f"{comparison} that queue {self.queue.full_name!r} {verb} ({key} in {value.file}, line {value.line})."
        return ValueError(text[0].upper() + text[1:])


def gibibytes(size: int) -> str:
    return f"{size / 2**30:g}G" if size % 2**29 == 0 else f"{size / 2**20:g}M"


def _seconds(value: Value, pair_unit: int) -> float:
    if re.fullmatch(r"[0-9_.]+", value.text()):
        return value.whole()
    try:
        return parse_duration(value.key, value.text(), pair_unit=pair_unit)
    except ValueError as error:
        raise value.mistake(str(error)) from None


def _bytes(value: Value, unit: str | None) -> int | None:
    text = value.text()
    if re.fullmatch(r"[0-9_.]+", text):
        unit = "M" if value.is_quoted else unit  # pysqa's rule for text
        if unit is None:
            return None
        text = text.replace("_", "") + unit
    try:
        return parse_size(value.key, text)
    except ValueError as error:
        raise value.mistake(str(error)) from None
