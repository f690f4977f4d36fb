"""What the coordinator shows of a cluster, now and for the whole run.

Times are in seconds, memory is in bytes, and None means unknown. A message turns each of these into a plain tuple, and
`of` turns it back.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

# What is going on now

Frame = tuple[str, int, str]
"""A stack frame's file, line and function."""


class Sample(NamedTuple):
    """A worker, as its supervisor sees it."""

    ticket: int = 0
    item: int = 0
    """The running item's place in its batch."""
    seconds: float = 0.0
    """The time since the running item or call began."""
    cpu_seconds: float = 0.0
    memory: int = 0
    """The memory in use. 0 where the system tells neither this nor `cpu_seconds`."""
    supervisor_memory: int = 0
    cpus: int = 1
    age: float = 0.0
    time_left: float | None = None
    peak_memory: int = 0
    """The most that `memory` has been seen to be."""


class WorkerView(NamedTuple):
    id: int
    host: str
    job: str
    state: str
    """The state as in `worker_info`, but a ready worker is `busy`, `idle`, `held`, `debugging` or `silent`."""
    function: str | None
    item: int | None
    seconds: float | None
    cpu: float | None
    """How many CPUs the worker has lately kept busy."""
    cpus: int
    memory: int | None
    held_by: int | None = None
    """The worker whose call has this one too. `function` and `item` are then of that call."""


class Stack(NamedTuple):
    worker: WorkerView
    frames: Sequence[Frame]
    """The frames, innermost first."""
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
    """The last errors, newest first."""
    waits: tuple[str, ...] = ()
    """What the oldest call with needs of each pool waits for."""

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Overview":
        age, queued_calls, jobs, workers, maps, errors, *waits = fields
        return cls(
            age,
            queued_calls,
            [JobView(*one) for one in jobs],
            [WorkerView(*one) for one in workers],
            [MapView(*one) for one in maps],
            [ErrorView(*one) for one in errors],
            *map(tuple, waits),
        )


# What the run has used. Moments count from the cluster's start.

START_UP, LOST = "(start-up)", "(lost)"
"""The labels that a timeline has in place of a function's name."""


class Shares(NamedTuple):
    """Where allocated CPU time went."""

    work: float = 0.0
    unused: float = 0.0
    """CPU time unused during calls: they waited, or used fewer CPUs than their worker had."""
    start_up: float = 0.0
    transfer: float = 0.0
    idle: float = 0.0
    tail: float = 0.0
    """CPU time that was idle until the last call of a spell of work had ended."""
    lost: float = 0.0

    def plus(self, other: "Shares") -> "Shares":
        return Shares(*map(sum, zip(self, other, strict=True)))


class Asked(NamedTuple):
    """What a manager was given."""

    kind: str
    options: Sequence[tuple[str, str]]
    """The options' names, and their values as source text. The number of workers has no name."""
    is_scheduler: bool
    memory: int | None
    is_in_own_job: bool = False
    """Whether the workers run in the script's job, whose time and memory the manager does not choose."""
    reserves_memory: bool = True


class ManagerUsage(NamedTuple):
    """The usage of all workers that came from equal managers."""

    asked: Asked
    most_workers: int = 0
    most_busy: int = 0
    """The most workers that were busy at one time. `most_workers` is also of one time."""
    cpus: int = 1
    queue_wait: float = 0.0
    lifetime: float = 0.0
    peak_memory: int = 0
    """The highest peak of any one worker. `queue_wait` and `lifetime` are also the greatest of any one."""
    cpu_seconds: float = 0.0
    """The CPU time as the system counts it, so with start-up and the supervisors."""
    shares: Shares = Shares()
    ran_out_of_memory: bool = False
    has_lent: bool = False
    """Whether items with needs have held several of these workers."""


class FunctionUsage(NamedTuple):
    name: str
    runs: int
    """How many calls and map items ran the function."""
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
    """The name of the function that took most of the stretch."""
    runs: int
    seconds: float
    error: str
    item: int | None = None
    """The first item in the stretch, if it is of a map."""


class Example(NamedTuple):
    """One call or map item."""

    function: str
    item: int | None
    call: str
    """The call as text, with its inputs where the coordinator was told them."""
    seconds: float = 0.0
    error: str = ""


class Failures(NamedTuple):
    """The failures of one function with one type of error."""

    kind: str
    total: int
    examples: Sequence[Example]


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
    failures: Sequence[Failures]
    slowest: Sequence[Example]

    @property
    def shares(self) -> Shares:
        return Shares(*map(sum, zip(*(one.shares for one in self.managers), strict=True)))

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Usage":
        seconds, managers, functions, lanes, failures, slowest = fields
        return cls(
            seconds,
            [ManagerUsage(*one)._replace(asked=Asked(*one[0]), shares=Shares(*one[8])) for one in managers],
            [FunctionUsage(*one) for one in functions],
            [Lane(*one)._replace(bars=[Bar(*bar) for bar in one[-1]]) for one in lanes],
            [Failures(kind, total, [Example(*one) for one in examples]) for kind, total, examples in failures],
            [Example(*one) for one in slowest],
        )
