"""What is submitted to a scheduler, and what it says in return."""

import re
from dataclasses import dataclass, field

from managers.launch import Status


@dataclass(frozen=True)
class Job:
    """A script to run once, or once for each element of an array. Its resources are the manager's.

    The body finds these in its environment:

    - WORKERS_JOB: its id, as `Scheduler.submit` returned it.
    - WORKERS_ARRAY_INDEX: from 0, and 0 outside an array.
    - WORKERS_RESTARTS: how often the scheduler has requeued it.
    - WORKERS_DEADLINE and WORKERS_WARN_BEFORE, when the time limit is known.

    Raises:
        ValueError: a name that some scheduler would refuse or misread.
    """

    name: str
    body: str = field(repr=False)
    """POSIX shell lines. They reach the scheduler on standard input, so they may hold a secret."""
    log_stem: str
    """The start of the logs' paths.

    Each element prints to `log_path(index)`. Where that cannot be written it runs all the same, with a local log.
    """
    array: int | None = None
    """How many elements the array has; None for a plain job."""
    max_running: int | None = None
    """How many elements may run at once."""
    tasks: int = 1
    """How many workers' worth of resources each element holds."""
    after: tuple[str, ...] = ()
    """Ids of jobs that must succeed first. Grid Engine and HTCondor only wait for them to end."""
    after_any: tuple[str, ...] = ()
    """Ids of jobs that must end first, in whatever way."""
    requeue: bool | None = None
    """Whether the scheduler may run the job again; None leaves that to the site."""
    append: bool = True
    """Whether a later run adds to the log, or starts it afresh."""
    private: str | None = field(default=None, repr=False)
    """Text for the body to read at `private_path`, where the scheduler lets others read its scripts."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]{0,199}", self.name):
            raise ValueError(
                f"{self.name!r} cannot name a job: start with a letter, then use letters, digits, _ . or -"
            )

    @property
    def private_path(self) -> str:
        """A file beside the logs that only the user can read."""
        return f"{self.log_stem}.{self.name}.private"

    def log_path(self, index: int = 0) -> str:
        return f"{self.log_stem}.{index}.log"


@dataclass(frozen=True)
class Identity:
    """How a running job learns who it is: shell expressions, as they would stand between double quotes."""

    id: str
    index: str = "0"
    restarts: str | None = "0"
    """How often the job has been requeued.

    None if the scheduler does not tell. The script then counts its own runs, in a file beside an appended log.
    """


@dataclass(frozen=True)
class Room:
    """How many elements a site will take, where that is fewer than were wanted."""

    most: int
    limit: str
    """The site's name for the rule."""
    per_array: bool
    """Whether the limit counts one array, or all of the user's jobs."""


@dataclass(frozen=True)
class JobInfo:
    """One job, or one element of an array, as the scheduler lists it."""

    id: str
    status: Status
    """The job's status.

    A job that can never start is QUEUED with the ending NEVER_STARTS. One that is being cleaned up is RUNNING.
    """
    name: str = ""
    node: str = ""
    exit_code: int | None = None
    """The exit code once the job's script has ended, where the scheduler tells. Negative for a signal."""
    restarts: int = 0
    listed: bool = True
    """Whether the scheduler lists the job. One that it has forgotten, or never knew, counts as ENDED."""
