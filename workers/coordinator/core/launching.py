"""Ordering workers from a manager, watching for them, and ordering again when they do not come."""

import functools
from collections.abc import Callable, Iterator, Sequence

from managers.base import ClusterManager
from managers.launch import Ending, Launch, ManagerError, QueueFull, State, Status
from workers.coordinator.core.allocations import Allocation, LaunchState, Order
from workers.coordinator.core.groups import MAX_FAILURES, Group
from workers.coordinator.core.outside import Outside
from workers.coordinator.core.workers import WorkerState
from workers.errors import LaunchError
from workers.observe.text import counted
from workers.protocol.requests import Notice

# No wait is unexplained: plain lines, fit for a terminal and for a log, that say why workers are not here yet.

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


# Orders

_FIRST_POLL, _LAST_POLL = 0.05, 0.5
_SLOW_SUBMISSION = 10.0
_FIRST_BACKOFF = 0.5
_LONGEST_WAIT_FOR_ROOM = 60.0
_GATHER = 0.1
"""Seconds before reordering, so that workers that are lost together are replaced in one job."""


class Launching:
    def __init__(self, outside: Outside, changed: Callable[[], None]) -> None:
        self._outside, self.changed = outside, changed
        self._reordering: set[Group] = set()
        self.last_failed: Group | None = None
        """The group whose launch failed last. Its error explains why there are no workers."""

    def order(self, group: Group, count: int | None) -> None:
        order = Order(group.name, count, count or group.manager.n or 1, elastic=group.bounds is not None)
        order.placed_at = self._outside.now()
        group.orders.append(order)
        slow = self._outside.later(_SLOW_SUBMISSION, lambda: self._notify(f"still submitting {group.manager!r}..."))

        def submitted(launches: Sequence[Launch], error: Exception | None) -> None:
            slow.cancel()
            order.allocations = [Allocation(launch, open_ended=group.manager.open_ended) for launch in launches]
            for remark in {launch.remark for launch in launches if launch.remark and not group.established}:
                self._notify(remark)
            wanted = order.expected
            order.move(LaunchState.ACTIVE if error is None and wanted else LaunchState.CLOSING)
            order.give_up(order.assumed - order.wanted)
            if isinstance(error, QueueFull) and group.retries and not group.closed:
                self._fit_into_queue(group, wanted, error)
            elif error is not None:
                reason = str(error) if isinstance(error, ManagerError | OSError) else repr(error)
                self.failed(group, order, wanted, reason, None if isinstance(error, ManagerError) else error)
            self.review(group, order)

        self._outside.submit(group, order, submitted)

    def slot_for(
        self, group: Group, order: Order, job: str | None, slot: int | None, siblings: int
    ) -> tuple[Allocation, int] | None:
        """The allocation and slot for a worker that has just connected. None if it is not wanted."""
        named = [allocation for allocation in order.allocations if allocation.launch.job_id == job]
        for allocation in sorted(named or order.allocations, key=lambda allocation: not allocation.expected):
            if order.state is LaunchState.ACTIVE and (found := allocation.slot_for(slot, siblings)) is not None:
                former = group.workers.get(allocation.workers.get(found, 0))  # its job was restarted
                is_surplus = former and (former.is_dismissed or (group.manager.replace and not former.counts))
                return None if is_surplus else (allocation, found)
        return None

    def close(self, group: Group, order: Order) -> None:
        """Close an order. Its allocations are cancelled once their workers are gone and the submission has returned."""
        if order.state in (LaunchState.SUBMITTING, LaunchState.ACTIVE):
            order.move(LaunchState.CLOSING if order.is_submitted else LaunchState.ABANDONED)
        self.review(group, order)

    def review(self, group: Group, order: Order) -> None:
        """Cancel the order's useless allocations, and watch those that owe workers. Call after any change."""
        for allocation in order.allocations:
            wanted = order.state is LaunchState.ACTIVE and (allocation.expected or allocation.open_ended)
            if allocation.is_held and not allocation.workers and not wanted:
                allocation.move(LaunchState.CANCELLING)
                allocation.awaited, allocation.returning = set(), {}
                self._outside.cancel(allocation, functools.partial(self._cancelled, group, order, allocation))
        if order.state is LaunchState.ACTIVE and order.expected and not order.is_watched:
            order.is_watched = True
            self._watch(group, order, WaitNotices(group.manager, self._outside.now()), _FIRST_POLL)
        if order.state in (LaunchState.ACTIVE, LaunchState.CLOSING) and not any(
            one.is_held for one in order.allocations
        ):
            order.move(LaunchState.CANCELLING)
            self._outside.stop_admitting(order)
        if order.state is LaunchState.CANCELLING and not order.is_cancelling:
            order.move(LaunchState.GONE)
            group.orders.remove(order)
        self.changed()

    def lost(self, group: Group, count: int, *, replaceable: bool) -> None:
        """Note that the group has lost that many workers, and replace them if it may."""
        if replaceable and group.manager.replace and group.failures < MAX_FAILURES and not group.closed:
            self.owe(group, count)

    def failed(
        self,
        group: Group,
        order: Order,
        count: int,
        reason: str,
        cause: Exception | None = None,
        *,
        replaceable: bool = True,
    ) -> None:
        if group.closed or not count:
            return
        error = LaunchError(f"Could not start {count} worker{'s' * (count != 1)} of {group.manager!r}: {reason}")
        error.__cause__ = cause
        if not order.has_failed:
            order.has_failed = True
            group.failures += 1
            group.error, self.last_failed = error, group
            if group.failures >= MAX_FAILURES and (group.manager.replace or group.bounds):
                group.error = LaunchError(f"Gave up after {MAX_FAILURES} failed launches in a row. {error}")
                group.owed, group.bounds = 0, None
            if group.established:
                self._notify(str(group.error))
        if group.established:
            self.lost(group, count, replaceable=replaceable)
        self.changed()

    def owe(self, group: Group, count: int, pause: float | None = None) -> None:
        def order_what_is_owed() -> None:
            self._reordering.discard(group)
            owed, group.owed = group.owed, 0
            if owed:
                self.order(group, owed)

        group.owed += count
        if group not in self._reordering:
            self._reordering.add(group)
            backoff = _FIRST_BACKOFF * 2 ** (group.failures - 1) if group.failures else _GATHER
            self._outside.later(pause or backoff, order_what_is_owed)

    def _fit_into_queue(self, group: Group, wanted: int, full: QueueFull) -> None:
        """Order as many as there is room for, and the rest later. It is no failure, as other jobs will end."""
        if wanted and not group.times_full:
            self._notify(
                f"the site limits your queued jobs ({full.limit}), so {group.manager!r} has room for"
                f" {full.room} of {wanted} more workers. The others follow when there is room."
            )
        group.times_full += bool(wanted)
        if fitting := min(full.room, wanted):
            self.order(group, fitting)
        if wanted > fitting:
            self.owe(group, wanted - fitting, min(2.0 * group.times_full, _LONGEST_WAIT_FOR_ROOM))

    def _cancelled(self, group: Group, order: Order, allocation: Allocation) -> None:
        allocation.move(LaunchState.GONE)
        self.review(group, order)

    def _watch(self, group: Group, order: Order, notices: WaitNotices, pause: float) -> None:
        before = self._outside.now()

        def look() -> None:
            order.is_watched = bool(order.expected)
            if late := [allocation for allocation in order.allocations if order.is_watched and allocation.expected]:
                self._outside.look_at(late, functools.partial(seen, late))

        def seen(late: list[Allocation], looks: list[tuple[Status, str]]) -> None:
            now = self._outside.now()
            elapsed = min(now - before, 2 * _LAST_POLL + 1)  # a stall of this process is not the job's fault
            for allocation, (status, output) in zip(late, looks, strict=True):
                allocation.status, allocation.output = status, output
                if status.state is not State.UNKNOWN:
                    allocation.running_for = allocation.running_for + elapsed if status.state is State.RUNNING else 0.0
                if order.state is LaunchState.ACTIVE:
                    self._judge(group, order, allocation)
            for text in notices.update([allocation for allocation in late if allocation.expected], now):
                self._notify(text)
            self._watch(group, order, notices, min(1.5 * pause, _LAST_POLL))
            self.review(group, order)

        self._outside.later(pause, look)

    def _judge(self, group: Group, order: Order, allocation: Allocation) -> None:
        replaceable = allocation.status.ending is not Ending.CANCELLED
        partly_well = any(group.workers[one].state is WorkerState.READY for one in allocation.workers.values())
        if gone := allocation.settle_returning(self._outside.now(), partly_well=partly_well):
            which = f"{counted(gone, 'worker')} of job {allocation.launch.job_id}"
            reason = allocation.status.reason
            self._notify(f"{which} will not come back." + (f" The job: {reason}" if reason else ""))
            self.lost(group, gone, replaceable=replaceable)
        failed, what_happened = allocation.failed_slots(group.connect_timeout)
        if failed:
            allocation.awaited -= failed
            reason = allocation.explain(what_happened)
            if order.refusal and order.refusal not in reason:
                reason += f"\nThe driver refused a worker: {order.refusal}"
            self.failed(group, order, len(failed), f"job {reason}", replaceable=replaceable)
        elif allocation.awaited and not group.manager.loopback:
            self._outside.dial_back(allocation)

    def _notify(self, text: str) -> None:
        self._outside.announce(Notice(text))
