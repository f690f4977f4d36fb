"""The one interface of all jobs: a `remote_map`, a named map, and what a `Registry` holds.

With it are the states of jobs and items, the rows of a table, and the progress bar.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import operator
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeVar, get_args

from workers.client.future import Future, call_back
from workers.client.options import Duration, wait_limit
from workers.errors import WorkersError
from workers.observe.progress import progress_bar
from workers.observe.text import as_text
from workers.threads import OUTCOME, in_background

# The state of a job, and of each of its items.

JobState = Literal["queued", "running", "done", "failed", "lost", "cancelled"]
UNFINISHED: tuple[JobState, ...] = ("queued", "running")
UNSUCCESSFUL: tuple[JobState, ...] = ("failed", "lost", "cancelled")
_PRECEDENCE: tuple[JobState, ...] = ("running", "queued", "failed", "lost", "cancelled")


class ItemStatus(NamedTuple):
    """One item of a map, or the only one of any other job."""

    state: JobState
    reason: str
    """Why it waits, where it runs, or how it failed."""
    id: str
    """The id of the scheduler's job that has the item, if it belongs to a detached job."""
    run_time: float | None = None
    """The seconds that the item has run, over all the allocations whose work was kept."""
    peak_memory: int | None = None
    """The peak memory in bytes of the process that ran the item. It is known once the item has ended."""


@dataclass(frozen=True)
class JobStatus:
    """One look at a job. The fields are those of `Job`, and `items` has an `ItemStatus` for each item."""

    name: str
    id: str
    state: JobState
    reason: str
    counts: dict[JobState, int]
    run_time: float | None
    peak_memory: int | None
    items: list[ItemStatus] = field(repr=False)

    @classmethod
    def of(cls, name: str, id: str, items: list[ItemStatus]) -> "JobStatus":
        state = state_of(counts := in_order(Counter(item.state for item in items)))
        index = next((index for index, item in enumerate(items) if item.state == state), None)
        reason = "" if index is None else items[index].reason
        if len(items) > 1 and state not in (*UNFINISHED, "done"):
            reason = f"item {index}: {reason}"
        times = [item.run_time for item in items if item.run_time is not None]
        peak = max((item.peak_memory for item in items if item.peak_memory), default=None)
        return cls(name, id, state, reason, counts, sum(times) if times else None, peak, items)


def in_order(counts: Mapping[JobState, int]) -> dict[JobState, int]:
    """The counts in the order of `JobState`, without the states that no item has."""
    return {state: counts[state] for state in get_args(JobState) if counts.get(state)}


def state_of(counts: Mapping[JobState, int]) -> JobState:
    return next((state for state in _PRECEDENCE if counts.get(state)), "done")


# A job's items as the rows of a table.

_COLUMNS = ("state", "result", "error", "time", "memory", "code")


def row_of(
    parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any], status: ItemStatus, value: Any, code: int
) -> dict[str, Any]:
    given = {parameters[at] if at < len(parameters) else f"arg{at + 1}": one for at, one in enumerate(args)} | dict(
        kwargs
    )
    row = apart_from(_COLUMNS, given)
    for name, argument in given.items():
        _spread(row, name, argument)
    error = status.reason if status.state in ("failed", "lost") else None
    row.update(zip(_COLUMNS, (status.state, value, error, status.run_time, status.peak_memory, code), strict=True))
    _spread(row, "result", value)
    return row


def add_exit_codes(rows: list[dict[str, Any]], errors: Mapping[int, BaseException]) -> None:
    """Add an `exit_code` column for a map of programs. It has None where a program has not ended by itself."""
    kinds = subprocess.CompletedProcess, subprocess.CalledProcessError
    endings = (errors.get(n, row["result"]) for n, row in enumerate(rows))
    codes = [ending.returncode if isinstance(ending, kinds) else None for ending in endings]
    if any(code is not None for code in codes):
        for row, code in zip(rows, codes, strict=True):
            _spread(row, "result", {"exit_code": code})


def apart_from(taken: Collection[str], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with `arg_` before each name that one of our columns has."""
    renamed = {}
    for name, value in arguments.items():
        free = name
        while free in taken or (free != name and free in arguments):
            free = f"arg_{free}"
        renamed[free] = value
    return renamed


def _spread(row: dict[str, Any], holder: str, value: Any) -> None:
    """Add a column for each field of the value. One whose name is taken gets that of its holder before it."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        value = dict(zip(value._fields, value, strict=True))
    for name, member in value.items() if isinstance(value, dict) and all(type(key) is str for key in value) else ():
        while name in row or name in _COLUMNS:
            name = f"{holder}_{name}"
        row[name] = member


# What a user who waits for a job is shown: the progress bar, and why nothing is happening.

_EXPLAIN_AFTER = 5.0


class ProgressDisplay:
    def __init__(self, progress: bool | str) -> None:
        self._progress = progress
        self._bar: Any = None
        self._counts: object = None
        self._changed_at = time.monotonic()
        self._told = ""

    def update(self, status: JobStatus) -> None:
        self.show(status.name, status.counts)
        news = status.reason.partition(", estimated")[0]
        is_simply_running = status.state == "running" and news.startswith("on ")
        is_stalled = time.monotonic() > self._changed_at + _EXPLAIN_AFTER
        if is_stalled and not is_simply_running and news != self._told:
            self._told = news
            say = print if self._bar is None else self._bar.write
            say(as_text(f"The job {status.name!r} is {status.state}: {status.reason}"), file=sys.stderr)

    def show(self, name: str, counts: Mapping[JobState, int]) -> None:
        if counts != self._counts:
            self._counts, self._changed_at = counts, time.monotonic()
            if self._progress:
                self._draw(name, counts)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _draw(self, name: str, counts: Mapping[JobState, int]) -> None:
        ended = sum(count for state, count in counts.items() if state not in UNFINISHED)
        if self._bar is None:
            label = self._progress if isinstance(self._progress, str) else as_text(name)
            self._bar = progress_bar(total=sum(counts.values()), initial=ended, desc=label)
        self._bar.total = sum(counts.values())
        self._bar.update(ended - self._bar.n)
        self._bar.set_postfix_str(", ".join(f"{count} {state}" for state, count in counts.items()))


# The job

Code = Literal["stored", "current"]
T = TypeVar("T")


class JobCancelled(WorkersError, concurrent.futures.CancelledError):
    """The error for asking for the result of a job that was cancelled."""


class BaseJob(Future[Any]):
    """Items that are queued, running or done. It is also a future of their results.

    A method that takes an item raises IndexError for one that the job does not have.
    """

    name: str
    _progress: bool | str = False

    # Looking

    def status(self) -> JobStatus:
        """All of the properties below from one look, and in `.items` the same for each item."""
        raise NotImplementedError

    @property
    def state(self) -> JobState:
        """The job's state: queued, running, done, failed, lost or cancelled. A map is done only if every item is."""
        return state_of(self.counts())

    @property
    def id(self) -> str:
        """The scheduler's id for the latest submission of a detached job."""
        return self.status().id

    @property
    def reason(self) -> str:
        """Why it waits, where it runs, or how it failed."""
        return self.status().reason

    @property
    def run_time(self) -> float | None:
        """The seconds that the job has run, summed over its items. None until one has started."""
        return self.status().run_time

    @property
    def peak_memory(self) -> int | None:
        """The most bytes that a detached job's runner and a program that it ran held by the end of an item."""
        return self.status().peak_memory

    def counts(self) -> dict[JobState, int]:
        """How many items are in each state that has any."""
        return self.status().counts

    def errors(self) -> dict[int, str]:
        """The message of each item that failed or was lost."""
        return {n: item.reason for n, item in enumerate(self.status().items) if item.state in ("failed", "lost")}

    def results(self) -> dict[int, Any]:
        """The values of the items that are done so far. Raises pickle.PicklingError if one cannot be loaded here."""
        raise NotImplementedError

    def inputs(self) -> list[tuple[Any, ...]]:
        """Each item's positional arguments."""
        raise NotImplementedError

    def table(self) -> list[dict[str, Any]]:
        """A row for each item, as things stand: its arguments by name, state, result, error, time, memory and code.

        The fields of a dict, a dataclass or a named tuple get columns too. `code` is 1, and counts on with each new
        version of the code. A map of `Command`s also has `exit_code`. Raises as `inputs` and `results` do.
        """
        items, values, parameters, versions = self.status().items, self.results(), self._parameters(), self._versions()
        rows = [
            row_of(parameters, args, {}, item, values.get(n) if item.state == "done" else None, versions.get(n, 1))
            for n, (args, item) in enumerate(zip(self.inputs(), items, strict=True))
        ]
        add_exit_codes(rows, self._exceptions())
        return rows

    def logs(self, item: int | None = None) -> str:  # type: ignore[override]
        """What the job, or one item, has printed in all its runs."""
        logs = self._logs()
        return "".join(logs[n] for n in sorted(logs)) if item is None else logs.get(self._index(item), "")

    def search(self, pattern: str | re.Pattern[str]) -> dict[int, list[str]]:
        """The lines of the logs in which a regular expression is found, by item. Raises re.error."""
        found = {n: list(filter(re.compile(pattern).search, text.splitlines())) for n, text in self._logs().items()}
        return {n: lines for n, lines in sorted(found.items()) if lines}

    def follow(self) -> Iterator[str]:
        """The lines of its logs, from the start and then as items end, until it has ended."""
        shown: dict[int, int] = {}
        for _ in self._looks(math.inf):
            for n, text in sorted(self._logs().items()):
                yield from text[shown.get(n, 0) :].splitlines()
                shown[n] = len(text)

    # Waiting

    def wait(self, timeout: Duration | None = None, *, progress: bool | str = False) -> JobStatus:  # type: ignore[override]
        """Wait until no item is queued or running. `progress` shows a bar; text is its label.

        Raises:
            TimeoutError: still waiting after `timeout`, in seconds or as "5m". The job goes on, as after Ctrl-C.
            LaunchError: the scheduler says that a detached job can never start. It stays in the queue.
        """
        self._wait_for_the_end(timeout, progress)
        return self.status()

    def result(self, timeout: Duration | None = None, *, progress: bool | str = False) -> Any:
        """Wait, and return the list of a map's values, a detached call's value, or 0 for a command.

        Raises:
            Exception: that of the first unsuccessful item. A map's has `.item`, `.inputs` and `.partial`.
            subprocess.CalledProcessError: a command's exit code was not 0.
            WorkerLost: it ended without an answer.
            LaunchError: it could not start.
            concurrent.futures.CancelledError: it was cancelled. This one is also a WorkersError.
            TimeoutError: as for `wait`.
        """
        raise NotImplementedError

    # Acting

    def cancel(self) -> bool:
        """Stop what is queued or running, and return whether anything was. Results and checkpoints are kept."""
        raise NotImplementedError

    def resubmit(self, *, items: Iterable[int] | None = None, code: Code = "stored") -> Self:
        """Run the failed, lost and cancelled items again.

        Args:
            items: run these instead, even if they are done.
            code: "stored" is what the job ran last. "current" takes today's function and values, for the same inputs.

        Raises:
            ValueError: the job is still queued or running.
        """
        wanted = self._to_run_again(self.status(), items, code)
        if (state := self.state) in UNFINISHED and wanted:
            raise ValueError(f"The job {self.name!r} is still {state}. Wait for it, or cancel it first.")
        if wanted:
            self._run_again(wanted, code)
            self._begin_anew()
        return self

    # As a future

    def done(self) -> bool:
        return OUTCOME in self._facts or self.state not in UNFINISHED

    def running(self) -> bool:
        return self.state == "running"

    def cancelled(self) -> bool:
        return self.state == "cancelled"

    def interrupt(self) -> None:
        self.cancel()

    def exception(self, timeout: Duration | None = None) -> BaseException | None:
        self._wait_for_the_end(timeout, False)
        if isinstance(error := self.outcome()[1], JobCancelled):
            raise error
        return error

    def listen(self, listener: Callable[[], object]) -> None:
        """Add a listener. The first one starts a thread that waits for the job's results."""
        if self._facts.setdefault("waiting", listener) is listener:
            in_background(self._settle)
        super().listen(listener)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        if self.done():
            call_back(fn, self)
        else:
            self.listen(functools.partial(in_background, call_back, fn, self))

    def __await__(self) -> Generator[Any, None, Any]:
        """Await the job's result. Giving up the wait does not cancel the job."""
        stand_in: Future[Any] = Future()
        stand_in.set_running_or_notify_cancel()
        self.listen(lambda: stand_in.settle(*self.outcome()))
        return stand_in.__await__()

    def __repr__(self) -> str:
        return f"<Job {self.name!r}>"

    def _settle(self) -> None:
        try:
            self.settle(self.result())
        except BaseException as error:
            self.settle(error=error)

    def _begin_anew(self) -> None:
        """Make the job a pending future again. Whoever still waits for the last run gets the outcome of this one."""
        if OUTCOME in self._facts:
            self._facts = {}

    # For each kind of job to provide

    def _function_name(self) -> str:
        return self.name

    def _exceptions(self) -> Mapping[int, BaseException]:
        """The exception of each item that failed."""
        return {}

    def _parameters(self) -> list[str]:
        raise NotImplementedError

    def _logs(self) -> dict[int, str]:
        raise NotImplementedError

    def _versions(self) -> dict[int, int]:
        """The version of the code that each item ran, for those that did not run the first."""
        return {}

    def _run_again(self, items: list[int], code: Code) -> None:
        raise NotImplementedError

    def _await_news(self, seconds: float) -> None:
        """Wait for a change in the job, for at most `seconds`."""
        raise NotImplementedError

    def _looks(self, timeout: float) -> Iterator[dict[JobState, int]]:
        """Yield the job's counts again and again, until it has ended or the time is up."""
        deadline = time.monotonic() + timeout
        while True:
            yield (counts := self.counts())
            if state_of(counts) not in UNFINISHED or (left := deadline - time.monotonic()) <= 0:
                return
            self._await_news(left)

    def _wait_for_the_end(self, timeout: Duration | None, progress: bool | str) -> None:
        self._watch(wait_limit(timeout), progress or self._progress, lambda: None)

    def _watch(self, limit: float | None, progress: bool | str, after_each_look: Callable[[], T]) -> T:
        """Wait until the job has ended. Returns what `after_each_look` gave last. Raises TimeoutError."""
        with contextlib.closing(ProgressDisplay(progress)) as display:
            for counts in self._looks(math.inf if limit is None else limit):
                display.show(self.name, counts)
                last = after_each_look()
        if (state := state_of(counts)) in UNFINISHED:
            raise TimeoutError(f"The job {self.name!r} is still {state} after {limit:g} s.")
        return last

    def _index(self, item: int, count: int | None = None) -> int:
        if not 0 <= operator.index(item) < (count := sum(self.counts().values()) if count is None else count):
            raise IndexError(f"The job {self.name!r} has no item {item}: it has {count}, numbered from 0.")
        return operator.index(item)

    def _to_run_again(self, status: JobStatus, items: Iterable[int] | None, code: object) -> list[int]:
        if code not in ("stored", "current"):
            raise ValueError(f'code must be "stored" or "current", not {code!r}')
        if items is None:
            return [n for n, item in enumerate(status.items) if item.state in UNSUCCESSFUL]
        return sorted({self._index(item, len(status.items)) for item in items})
