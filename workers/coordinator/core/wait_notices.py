"""No wait is unexplained: plain lines, fit for a terminal and for a log, that say why workers are not here yet."""

import time

from managers.base import ClusterManager
from managers.launch import State
from workers.coordinator.core.allocations import Job
from workers.observe.notices import notify

_QUIET_AT_FIRST = 1.5
_QUIET_WHILE_STARTING = 8.0
_SHORTEST_GAP = 3.0
_REMINDER = 300.0


class WaitNotices:
    def __init__(self, manager: ClusterManager) -> None:
        self._manager = manager
        self._began = time.monotonic()
        self._said_at = self._began + _QUIET_AT_FIRST - _SHORTEST_GAP
        self._said: list[str] = []

    def update(self, jobs: list[Job]) -> None:
        now = time.monotonic()
        by_reason: dict[str, list[Job]] = {}
        for job in jobs:
            if reason := _reason(job):
                by_reason.setdefault(reason, []).append(job)
        if not by_reason or now - self._said_at < (_REMINDER if list(by_reason) == self._said else _SHORTEST_GAP):
            return
        self._said, self._said_at = list(by_reason), now
        for reason, alike in list(by_reason.items())[:3]:
            count = sum(job.expected for job in alike)
            others = f" (like {len(alike) - 1} more)" if len(alike) > 1 else ""
            notify(
                f"waiting for {count} worker{'s' * (count != 1)} of {self._manager!r},"
                f" {_clock(now - self._began)} so far: job {alike[0].launch.job_id}{others} {reason}"
            )


def _reason(job: Job) -> str:
    status = job.status
    detail = f": {status.reason}" if status.reason else ""
    if status.state is State.QUEUED:
        return f"is queued{detail}"
    if status.state is State.UNKNOWN:
        return f"cannot be looked up just now{detail}"
    if job.returning:
        return f"was stopped, and may be requeued{detail}"
    return f"runs, but its workers have not connected yet{detail}" if job.running_for > _QUIET_WHILE_STARTING else ""


def _clock(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
