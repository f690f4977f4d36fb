"""What passes between the driver and a manager: a request goes in, launches come out."""

import enum
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from managers.text import without_credentials


class ManagerError(Exception):
    """A manager could not do what was asked. The text says what ran, where, what it printed, and the likely fix."""

    def __str__(self) -> str:
        return without_credentials(super().__str__())


class QueueFull(ManagerError):
    """The site lets the user queue no more jobs just now, or only `room` more. `limit` is its name for the rule."""

    def __init__(self, text: str, limit: str = "", room: int = 0) -> None:
        super().__init__(text)
        self.limit, self.room = limit, room


@dataclass(frozen=True)
class Request:
    """Asks a manager for workers.

    Each worker is the command `[python, *args, address]`, with `secret` on its standard input.
    """

    name: str
    """The request's name. It is unique, and safe as a job name or a file name."""
    args: tuple[str, ...]
    secret: str = field(repr=False)
    """The workers' input: ASCII lines, up to a few hundred KB.

    It must never be in argv, the environment, a log or a file that others can read.
    """
    listen: Callable[[], str] = field(repr=False)
    """Opens the driver's port and returns the address for workers that can reach this machine: `host:port,...`."""
    accept: Callable[[socket.socket], None] = field(repr=False)
    """Hands the driver a worker's connection that arrived some other way. Any thread may call it."""
    count: int | None = None
    """How many workers to start, when not the manager's own number: for a replacement, or to grow a group."""
    elastic: bool = False
    """Whether the workers may be given back one by one, so that a job for each is better than one for all."""
    log_dir: str | None = None
    """The user's folder for logs, if they gave one."""
    lease: float = 300.0
    """The seconds for which whatever is launched holds on for a driver that it cannot reach."""
    lasting: bool = False
    """Whether the workers are for a named cluster, and should outlive this process if they can."""
    notify: Callable[[str], None] = field(default=lambda text: None, repr=False)
    """Shows the user one line. Any thread may call it."""
    is_wanted: Callable[[], bool] = field(default=lambda: True, repr=False)
    """Whether the user still wants these workers.

    Once they are being closed down, nothing should wait for a login to come back.
    """


class State(enum.Enum):
    """Where a launch is in its life. UNKNOWN means that nobody could be asked, not that the job is gone."""

    QUEUED = "queued"
    RUNNING = "running"
    ENDED = "ended"
    UNKNOWN = "unknown"


class Ending(enum.Enum):
    """Why a launch ended, or is being ended."""

    EXITED = "exited"
    CANCELLED = "cancelled"
    TIME_LIMIT = "reached its time limit"
    PREEMPTED = "preempted"
    NODE_FAILURE = "lost its node"
    OUT_OF_MEMORY = "ran out of memory"
    NEVER_STARTS = "can never start"
    LOGIN_LOST = "lost its SSH login"
    REQUEUED = "requeued"


@dataclass(frozen=True)
class Status:
    """The status of a launch at one moment."""

    state: State
    reason: str = ""
    """Text for the user: why the launch waits and until when, or its last state, exit code and node."""
    ending: Ending | None = None
    """Why the launch ends.

    It is set once ENDED, and earlier when known: while the launch is being stopped, or after the scheduler has requeued
    it.
    """
    fix: str = ""
    """The likely fix, when one is known."""
    exited: frozenset[int] = frozenset()
    """The slots whose command has ended while the rest of the launch runs on."""


class Launch(ABC):
    """One job, process or login, which brings `count` workers. Methods may block briefly, in any thread."""

    job_id: str
    """The id, as the user would give it to the scheduler. Equal to WORKERS_JOB in its workers, where that is set."""
    count: int | None
    """How many workers the launch brings. None when only the far side knows."""
    command: str
    """What was run and where, for error messages. Holds no secret."""
    remark = ""
    """Something about the launch that the user may not expect. It is said once."""
    memo: tuple[str | int | float, ...] | None = None
    """What `ClusterManager.rejoin` needs, if the launch outlives the process that made it."""

    @abstractmethod
    def status(self) -> Status:
        """The launch's status now.

        It is asked for several times a second while workers are awaited, so cache whatever is costly. Never raises.
        """

    @abstractmethod
    def output(self) -> str:
        """The end of what the launch has printed so far. Called as often as `status`, while it runs. Never raises."""

    @abstractmethod
    def cancel(self) -> None:
        """End the launch and free all that it holds. The driver always calls it in the end, maybe more than once."""

    def expect_change(self) -> None:  # noqa: B027 - optional
        """Called when something has happened to a worker: the next `status` should not come from an old cache."""

    def is_cut_off(self) -> bool:
        """Whether the login that carries its workers' links is down just now, and may come back. Never blocks."""
        return False

    def dial(self, host: str, port: int, timeout: float) -> socket.socket:
        """Connect to a worker that could not reach the driver, from wherever this launch was started."""
        return socket.create_connection((host, port), timeout)
