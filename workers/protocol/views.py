"""What the coordinator shows of a cluster. Times are in seconds, memory is in bytes, and None means unknown.

A message turns each of these into a plain tuple. `of` turns it back.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

Frame = tuple[str, int, str]
"""File, line and function."""


class Sample(NamedTuple):
    """A worker, as its supervisor sees it."""

    ticket: int = 0
    item: int = 0
    """Its place in the batch."""
    seconds: float = 0.0
    """Since that item or call began."""
    cpu_seconds: float = 0.0
    memory: int = 0
    """0 where the system tells neither this nor `cpu_seconds`."""
    supervisor_memory: int = 0
    cpus: int = 1
    age: float = 0.0
    time_left: float | None = None


class WorkerView(NamedTuple):
    id: int
    host: str
    job: str
    state: str
    """As in `worker_info`, but a ready one is `busy`, `idle`, `debugging` or `silent`."""
    function: str | None
    item: int | None
    seconds: float | None
    cpu: float | None
    """How many CPUs it has lately kept busy."""
    cpus: int
    memory: int | None


class Stack(NamedTuple):
    worker: WorkerView
    frames: Sequence[Frame]
    """Innermost first."""
    holds_gil: bool

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Stack":
        return cls(WorkerView(*fields[0]), tuple(fields[1]), fields[2])


class JobView(NamedTuple):
    id: str
    manager: str
    state: str
    reason: str
    workers: int
    awaited: int
    time_left: float | None


class MapView(NamedTuple):
    function: str
    done: int
    failed: int
    total: int | None
    rate: float
    time_to_go: float | None
    has_ended: bool


class ErrorView(NamedTuple):
    age: float
    worker: int | None
    function: str | None
    item: int | None
    text: str


class Overview(NamedTuple):
    age: float
    queued_calls: int
    jobs: Sequence[JobView]
    workers: Sequence[WorkerView]
    maps: Sequence[MapView]
    errors: Sequence[ErrorView]
    """Newest first."""

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Overview":
        age, queued_calls, jobs, workers, maps, errors = fields
        return cls(
            age,
            queued_calls,
            [JobView(*one) for one in jobs],
            [WorkerView(*one) for one in workers],
            [MapView(*one) for one in maps],
            [ErrorView(*one) for one in errors],
        )
