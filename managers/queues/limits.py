"""A queue's limits. A request outside them is refused, never trimmed."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from managers.base import ClusterManager
from managers.group_limits import Bound, GroupLimits
from managers.queues.files import Queue
from managers.queues.values import Value
from managers.ssh import SSHManager
from managers.units import clock, parse_duration, parse_size

KEYS = ("cores_min", "cores_max", "run_time_max", "memory_max")
_PER_CORE = re.compile(r"\s*(/|per\s)\s*(core|cpu|slot)$", re.IGNORECASE)


class Incomplete(ValueError):
    """The queue is in order, but a request must say more than this one does."""


@dataclass(frozen=True)
class Limits:
    """A queue's limits. They are plain values, since a registry stores them with a queue's template."""

    queue_name: str
    places: Mapping[str, str]
    """The file and line of each limit that is given."""
    cores_min: int | None
    cores_max: int | None
    seconds: float | None
    memory: int | None
    """`memory_max` in bytes; None also for a bare number whose unit nothing tells."""
    memory_text: str
    """`memory_max` as it was written."""
    per_core: bool
    """Whether `memory` is for each core, or for all workers together."""

    @classmethod
    def of(cls, queue: Queue, memory_unit: str | None = None, pair_unit: int = 1, per_core: bool = False) -> "Limits":
        """Read a queue's limits.

        `memory_unit` and `per_core` are how the queue's template uses `memory_max`; `pair_unit` is its manager's.
        """
        least, most, time, memory = map(queue.setting, KEYS)
        if least and most and least.whole() > most.whole():
            raise least.mistake(f"{least.whole()} is more than cores_max, {most.whole()}.")
        seconds, size = time and _seconds(time, pair_unit), memory and _bytes(memory, memory_unit)
        per_core = per_core or bool(memory and _PER_CORE.search(memory.text()))
        places = {key: f"{value.file}, line {value.line}" for key in KEYS if (value := queue.setting(key))}
        cores = least and least.whole(), most and most.whole()
        return cls(queue.full_name, places, *cores, seconds, size, memory.text() if memory else "", per_core)

    def check(self, workers: int, cpus: int, seconds: float | None, memory_each: int | None, *, exact: bool) -> None:
        """Raises ValueError if the request is outside the limits. If not `exact`, there may be more workers."""
        cores = f"{workers * cpus} core{'s' * (workers * cpus != 1)} ({workers} x {cpus} for each worker)"
        if self.cores_max is not None and workers * cpus > self.cores_max:
            raise self._refusal("cores_max", f"{cores} is more than the {self.cores_max}")
        if exact and self.cores_min is not None and workers * cpus < self.cores_min:
            raise self._refusal("cores_min", f"{cores} is less than the {self.cores_min}", "requires")
        if seconds and self.seconds and seconds > self.seconds:
            raise self._refusal("run_time_max", f"a time of {clock(seconds)} is more than the {clock(self.seconds)}")
        self.check_memory(workers, cpus, memory_each)

    def check_memory(self, workers: int, cpus: int, memory_each: int | None) -> None:
        if memory_each and "memory_max" in self.places:
            if self.memory is None:
                text = f"memory= cannot be checked against {self.memory_text}. Add a unit, such as M or G."
                raise ValueError(f"{self.places['memory_max']}: memory_max: {text}")
            each, most = gibibytes(memory_each), gibibytes(self.memory)
            if self.per_core and memory_each > cpus * self.memory:
                asked = f"{each} for a worker with {cpus} core{'s' * (cpus != 1)}"
                raise self._refusal("memory_max", f"{asked} is more than the {most} per core")
            if not self.per_core and workers * memory_each > self.memory:
                asked = f"{gibibytes(workers * memory_each)} ({workers} x {each} for each worker)"
                refusal = self._refusal("memory_max", f"{asked} is more than the {most}")
                raise ValueError(f"{refusal} If that limit is for each core, write it as {most}/core.")

    def _refusal(self, key: str, comparison: str, verb: str = "allows") -> ValueError:
        text = f"{comparison} {self.source(key, verb)}."
        return ValueError(text[0].upper() + text[1:])

    def source(self, key: str, verb: str = "allows") -> str:
        return f"that queue {self.queue_name!r} {verb} ({key} in {self.places[key]})"


def enforce(limits: Sequence[Limits], manager: ClusterManager) -> list[str]:
    """Refuses a manager that is outside the limits, and binds its group to them. Returns notes for the user."""
    cpus, workers, exact = manager.cpus or 1, manager.n or 1, True
    if isinstance(manager, SSHManager) and manager.n is None:
        workers, exact = sum(1 if count == "auto" else count for _, count in manager.hosts), False
    for one in limits:
        one.check(workers, cpus, getattr(manager, "time", None), manager.memory, exact=exact)
        one.check_memory(1, cpus, manager.max_memory)
    manager.group_limits = _for_a_group(limits, cpus, manager.memory)
    return [
        f"{place}: {key} cannot be checked, since a host's count is `auto`. Give n, or a number for each host."
        for one in limits
        for key, place in one.places.items()
        if not exact and key.startswith("cores")
    ]


def _for_a_group(limits: Sequence[Limits], cpus: int, memory_each: int | None) -> GroupLimits:
    """The same limits as numbers of such workers, for when their group changes its size."""
    fewest, most = [], []
    for one in limits:
        if one.cores_min:
            fewest.append(Bound(-(-one.cores_min // cpus), one.source("cores_min", "requires")))
        if one.cores_max is not None:
            most.append(Bound(one.cores_max // cpus, one.source("cores_max")))
        if one.memory and memory_each and not one.per_core:
            most.append(Bound(one.memory // memory_each, one.source("memory_max")))
    return GroupLimits(max(fewest, default=None), min(most, default=None))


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
    text = _PER_CORE.sub("", value.text())
    if re.fullmatch(r"[0-9_.]+", text):
        unit = "M" if value.is_quoted else unit  # pysqa's rule for text
        if unit is None:
            return None
        text = text.replace("_", "") + unit
    try:
        return parse_size(value.key, text)
    except ValueError as error:
        raise value.mistake(str(error)) from None
