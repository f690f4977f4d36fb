"""Requests about workers and their groups, and what the driver hears of them."""

from typing import Any, NamedTuple

from workers.protocol.calls import CallSpec, Target
from workers.protocol.requests.base import Request


class Members(Request):
    target: Target


class Capacity(Request):
    """Answers with how many workers serve the target, and how long a batch should run."""

    target: Target


class Breadth(Request):
    """Answers with how many workers could serve the target, counting those that are coming or a backlog would bring."""

    target: Target


class Describe(Request):
    worker: int


class LastOutput(Request):
    worker: int


class RouteOf(Request):
    worker: int


class InterruptWorkers(Request):
    """Interrupts these workers, or all if the list is empty."""

    workers: list[int]


class Hurry(Request):
    """The workers of this group, or all, are to get no time for slow exit handlers."""

    group: str | None


class OpenGroup(Request):
    """Opens a group, and answers with its name and whether it is new.

    One that has a title, the user's name for it, may exist already.
    """

    manager: Any
    connect_timeout: float
    title: str | None
    manager_digest: bytes
    """A digest that is equal for managers that were made alike."""


class StartGroup(Request):
    group: str
    min_workers: int | None
    timeout: float | None


class AwaitWorkers(Request):
    group: str
    wanted: int | None
    timeout: float | None


class Scale(Request):
    group: str
    size: int


class Adapt(Request):
    group: str
    minimum: int
    maximum: int
    idle: float


class Preempt(Request):
    group: str
    workers: list[int]
    grace: float


class CloseGroup(Request):
    group: str


class ReleaseGroup(Request):
    """Says that the user no longer has the group's object."""

    group: str


class RemoveWorkers(Request):
    workers: list[int]


class Everywhere(Request):
    """Answers with (worker, outcome, payload) for each worker that stayed."""

    spec: CallSpec


class Shutdown(Request):
    pass


class Notice(Request):
    text: str


class WorkerJoined(Request):
    worker: int
    host: str


class WorkerListed(Request):
    worker: int
    group: str
    takes_work: bool


class WorkerLeft(Request):
    worker: int


class WorkerPrinted(Request):
    """A worker's output, as bytes and reports."""

    worker: int
    descriptor: int
    pieces: list[Any]
    caller: Any


class GroupGone(Request):
    group: str


class RunnerSettings(NamedTuple):
    """The argument of every runner's first call."""

    worker: int
    is_first_runner: bool
    search_path: list[str] | None  # the driver's, for a worker that shares its installation
    shadowed: list[str]  # names of the standard library that the project may use for modules of its own
    has_includes: bool
    direct_line: tuple[bytes, int] | None  # where a coordinator on the same machine listens, and its process id
    group: str  # by this name a snapshot lists its included files
    launched_in: tuple[Any, ...]  # the script's folder, and checksums of its variables
    fixed_variables: list[str]
    fixed_folder: bool
    hash_seed: str
    max_calls: int | None
    debug: bool
