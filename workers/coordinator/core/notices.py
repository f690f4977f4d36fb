"""No wait is unexplained: plain lines, fit for a terminal and for a log, that say why workers are not here yet."""

from collections.abc import Iterator

from managers.base import ClusterManager
from managers.launch import State
from workers.coordinator.core.allocations import Allocation

_QUIET_AT_FIRST = 1.5
_QUIET_WHILE_STARTING = 8.0
_SHORTEST_GAP = 3.0
_REMINDER = 300.0


class WaitNotices:
    def __init__(self, manager: ClusterManager, now: float) -> None:
        self._manager = manager
        self._began = now
        self._said_at = self._began + _QUIET_AT_FIRST - _SHORTEST_GAP
        self._said: list[str] = []

    def update(self, allocations: list[Allocation], now: float) -> Iterator[str]:
        by_reason: dict[str, list[Allocation]] = {}
        for allocation in allocations:
            if reason := _reason(allocation):
                by_reason.setdefault(reason, []).append(allocation)
        if not by_reason or now - self._said_at < (_REMINDER if list(by_reason) == self._said else _SHORTEST_GAP):
            return
        self._said, self._said_at = list(by_reason), now
        for reason, alike in list(by_reason.items())[:3]:
            count = sum(allocation.expected for allocation in alike)
            others = f" (like {len(alike) - 1} more)" if len(alike) > 1 else ""
            yield (
                f"waiting for {count} worker{'s' * (count != 1)} of {self._manager!r},"
                f" {_clock(now - self._began)} so far: job {alike[0].launch.job_id}{others} {reason}"
            )


def _reason(allocation: Allocation) -> str:
    status = allocation.status
    detail = f": {status.reason}" if status.reason else ""
    if status.state is State.QUEUED:
        return f"is queued{detail}"
    if status.state is State.UNKNOWN:
        return f"cannot be looked up just now{detail}"
    if allocation.returning:
        return f"was stopped, and may be requeued{detail}"
    return (
        f"runs, but its workers have not connected yet{detail}"
        if allocation.running_for > _QUIET_WHILE_STARTING
        else ""
    )


def _clock(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
