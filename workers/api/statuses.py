"""The state of a job, and of each of its items."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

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
    """Of the scheduler's job that has it, if it is a detached job's."""
    run_time: float | None = None
    """In seconds, over all the allocations whose work was kept."""
    peak_memory: int | None = None
    """In bytes, of the process that ran it. Known once it has ended, except on Windows."""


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
    """Without the states that no item has."""
    return {state: counts[state] for state in get_args(JobState) if counts.get(state)}


def state_of(counts: Mapping[JobState, int]) -> JobState:
    return next((state for state in _PRECEDENCE if counts.get(state)), "done")
