"""What a run has used. Times are in seconds and memory is in bytes. Moments count from the cluster's start.

A message turns each of these into a plain tuple. `Usage.of` turns them back.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

START_UP, LOST = "(start-up)", "(lost)"
"""In a timeline, in place of a function's name."""


class Shares(NamedTuple):
    """Where allocated CPU time went."""

    work: float = 0.0
    unused: float = 0.0
    """During calls: they waited, or used fewer CPUs than their worker had."""
    start_up: float = 0.0
    transfer: float = 0.0
    idle: float = 0.0
    tail: float = 0.0
    """Idle until the last call of a spell of work had ended."""
    lost: float = 0.0

    def plus(self, other: "Shares") -> "Shares":
        return Shares(*map(sum, zip(self, other, strict=True)))


class Asked(NamedTuple):
    """What a manager was given."""

    kind: str
    options: Sequence[tuple[str, str]]
    """Names, and values as source text. The number of workers has no name."""
    is_scheduler: bool
    memory: int | None


class ManagerUsage(NamedTuple):
    """Of all workers that came from equal managers."""

    asked: Asked
    most_workers: int = 0
    most_busy: int = 0
    """Both at one time."""
    cpus: int = 1
    queue_wait: float = 0.0
    lifetime: float = 0.0
    peak_memory: int = 0
    """These three are the greatest of any one worker."""
    cpu_seconds: float = 0.0
    """As the system counts them, so with start-up and the supervisors."""
    shares: Shares = Shares()


class FunctionUsage(NamedTuple):
    name: str
    runs: int
    """Calls and map items."""
    single_calls: int
    failures: int
    seconds: float
    peak_memory: int
    resent: int
    """The bytes of large arguments that resembled those of the call before."""
    times_resent: int


class Bar(NamedTuple):
    """A stretch of one worker's time."""

    start: float
    end: float
    name: str
    """Of the function that took most of it."""
    runs: int
    seconds: float
    error: str


class Lane(NamedTuple):
    worker: int
    host: str
    start: float
    end: float
    bars: Sequence[Bar]


class Usage(NamedTuple):
    seconds: float
    managers: Sequence[ManagerUsage]
    functions: Sequence[FunctionUsage]
    lanes: Sequence[Lane]
    errors: Sequence[str]

    @property
    def shares(self) -> Shares:
        return Shares(*map(sum, zip(*(one.shares for one in self.managers), strict=True)))

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Usage":
        seconds, managers, functions, lanes, errors = fields
        return cls(
            seconds,
            [ManagerUsage(*one)._replace(asked=Asked(*one[0]), shares=Shares(*one[-1])) for one in managers],
            [FunctionUsage(*one) for one in functions],
            [Lane(*one)._replace(bars=[Bar(*bar) for bar in one[-1]]) for one in lanes],
            errors,
        )
