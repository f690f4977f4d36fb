"""Watches the board while a runner is busy, and stops what runs too long. Workers and detached jobs both do that.

A live worker's watchdog also takes back what waits behind a slow call. The supervisor's samples are taken here too.
"""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from workers.protocol import messages
from workers.worker import board, stacks
from workers.worker.board import ARMED, CLAIMED, DEADLINE, EPOCH, ITEM, OVERRUN_AT, STARTED
from workers.worker.system import gauges, process

# What a supervisor can say of its worker, whatever the runner does.


def sample(cells: board.Cells, runner: process.RunnerProcess, moved_at: float, cpus: int) -> tuple[object, ...]:
    """The fields of `workers.protocol.views.Sample`. `moved_at` is when the runner was first seen at this item."""
    item, ends_at = int(cells[board.ITEM]), cells[board.ENDS_AT]
    began = max(cells[board.BEGAN_AT], moved_at if item else 0.0)
    time_left = max(0.0, ends_at - time.time()) if ends_at else None
    position = int(cells[board.STARTED]), item, time.monotonic() - began
    return *position, *gauges.usage(runner), cpus, gauges.age(), time_left


def runner_stack(shared: process.SharedBoard, runner: process.RunnerProcess) -> list[stacks.Frame]:
    return stacks.in_dump(gauges.dump(shared, runner.pid))


def _whereabouts(frames: list[stacks.Frame]) -> str:
    """Where the call is, as text for the end of a sentence."""
    places = [f"{file}:{line} in {function}" for file, line, function in frames[:4]]
    return f" at {', called from '.join(places)}" if places else ""


# Stopping a call: first an interrupt, and then the kill of its runner.

_GRACE = {board.FOR_TIMEOUT: 1.0, board.FOR_USER: 5.0}
"""Seconds from the interrupt to the kill."""


class _Stopping(NamedTuple):
    ticket: float
    item: float
    reason: int
    kill_at: float


class Watchdog:
    """Stops one runner's overdue calls. It acts only in `check`, which its owner calls several times a second."""

    def __init__(self, shared: process.SharedBoard, runner: process.RunnerProcess) -> None:
        self._board, self._cells = shared, shared.cells
        self._runner = runner
        self._stopping: _Stopping | None = None
        self.killed_for = 0
        self.account_of_kill = ""
        """Why the runner was killed and where its call was, as the rest of the sentence "The runner ..."."""

    def check(self) -> None:
        cells, now = self._cells, time.monotonic()
        position = cells[STARTED], cells[ITEM]
        if self._stopping is not None:
            self._follow_up(self._stopping, position, now)
        elif 0 < cells[DEADLINE] <= now and position == (cells[STARTED], cells[ITEM]):
            self._stop(board.FOR_TIMEOUT)

    def _stop(self, reason: int) -> None:
        cells = self._cells
        self._stopping = _Stopping(cells[CLAIMED], cells[ITEM], reason, time.monotonic() + _GRACE[reason])
        self._before_interrupt(reason)
        self._signal(reason)

    def _before_interrupt(self, reason: int) -> None:
        """A hook that runs once a call has been chosen for stopping, before it is signalled."""

    def _signal(self, reason: int) -> None:
        cells = self._cells
        cells[board.SIGNAL_TICKET], cells[board.SIGNAL_ITEM] = cells[CLAIMED], cells[ITEM]
        cells[board.SIGNAL_REASON] = reason
        self._runner.interrupt()

    def _follow_up(self, stopping: _Stopping, position: tuple[float, float], now: float) -> None:
        if position != (stopping.ticket, stopping.item) or not self._cells[ARMED]:
            self._stopping = None
        elif now >= stopping.kill_at and not self.killed_for:
            self.killed_for = stopping.reason
            where = _whereabouts(runner_stack(self._board, self._runner))
            self.account_of_kill = f"ignored the interrupt for {_GRACE[stopping.reason]:g} s, and was killed{where}"
            self._runner.kill()
        elif self._cells[board.SIGNAL_REASON] == board.ASK_AGAIN:
            self._signal(stopping.reason)


# A live worker's watchdog, which polls on the supervisor's loop.

_FAST_POLL, _SLOW_POLL = 0.01, 0.25
_STORE_DELAY = 0.001
"""Seconds from raising EPOCH to reading what the runner has claimed. The delay stands in for a memory fence.

The runner stores CLAIMED or ITEM and then loads EPOCH; the supervisor stores EPOCH and then loads CLAIMED and ITEM.
A processor may hold a store back past a later load. If both sides read the old value, a call is handed back and also
runs. With the delay, that needs one of the stores to stay invisible for half a millisecond. A running processor
writes its stores out within microseconds, and a process that is descheduled passes a fence in the kernel. This is
how hardware behaves; no memory model promises a time.

A real fence would cost the runner time on every item. Those that another process can impose do not serve everywhere:
Linux's `membarrier` either interrupts every registered runner on the node or is refused on `nohz_full` kernels, and
Windows documents `FlushProcessWriteBuffers` only for the threads of its caller.
"""


class LiveWatchdog(Watchdog):
    def __init__(self, shared: process.SharedBoard, runner: process.RunnerProcess, report: Callable[..., None]) -> None:
        super().__init__(shared, runner)
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._last_position = (0.0, 0.0)
        self._overran = 0.0
        self._retired = False
        self.spent: asyncio.Future[None] = self._loop.create_future()
        """A future that is done when the runner has begun to make way for a fresh one."""
        self.forwarded = 0
        """Bytes of calls sent to the runner."""
        self.alert = False
        """Whether the next poll is due soon. If not, call `wake` on any sign of activity."""
        self.moved_at = 0.0
        """When the runner was first seen at its present item."""
        self.peak_memory = 0
        """The peak memory of all the worker's processes together. The system keeps a peak only for each by itself."""
        self._weighed_at = time.monotonic()

    @property
    def busy(self) -> bool:
        return bool(self._cells[board.IDLE_AFTER] != self.forwarded or self._cells[board.ON_DIRECT_LINE])

    def wake(self) -> None:
        self._poll_after(_FAST_POLL)

    def retire(self) -> None:
        self._retired = True
        if self._timer is not None:
            self._timer.cancel()

    def take_back(self, then: Callable[[], None] | None = None) -> None:
        """Take back the calls and items that have been sent but have not started, so that none of them starts."""
        self._cells[EPOCH] += 1
        due = time.perf_counter() + _STORE_DELAY
        self._loop.call_later(_STORE_DELAY, self._report_handback, int(self._cells[EPOCH]), due, then)

    def interrupt(self, ticket: int) -> None:
        def stop_it() -> None:
            if self._stopping is None or self._stopping.ticket != ticket:
                self._stop(board.FOR_USER)

        self.take_back(lambda: self._once_armed(ticket, stop_it))

    def warn(self) -> None:
        self._cells[board.WARNED] = 1

        def tell_it() -> None:
            if self._stopping is None:
                self._signal(board.FOR_WARNING)

        self.take_back(lambda: self._once_armed(self._cells[CLAIMED], tell_it))

    def _once_armed(self, ticket: float, action: Callable[[], None]) -> None:
        """Run `action` once the call is in user code. A signal between its claim and its start would be ignored."""
        cells = self._cells
        if cells[CLAIMED] == ticket and self.busy and not self._retired:
            if cells[ARMED]:
                action()
            else:
                self._loop.call_later(_FAST_POLL, self._once_armed, ticket, action)

    def _report_handback(self, epoch: int, due: float, then: Callable[[], None] | None) -> None:
        # asyncio may run a timer early by one tick of its clock, which can be 16 ms on Windows.
        if time.perf_counter() < due:
            self._loop.call_later(_STORE_DELAY, self._report_handback, epoch, due, then)
        elif not self._retired:
            ticket = int(self._cells[CLAIMED])
            # A call that is only claimed may yet be skipped and sent again whole, and ITEM is still an earlier call's.
            item = int(self._cells[ITEM]) if self._cells[STARTED] == ticket else None
            self._report(messages.HANDBACK, epoch, ticket, item)
            if then is not None:
                then()

    def _before_interrupt(self, reason: int) -> None:
        if reason == board.FOR_TIMEOUT:
            self.take_back()
        self.wake()

    def _poll_after(self, delay: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.alert = delay <= _FAST_POLL
        self._timer = None if self._retired else self._loop.call_later(delay, self._poll)

    def _poll(self) -> None:
        cells, now = self._cells, time.monotonic()
        position = cells[STARTED], cells[ITEM]
        deadline, overrun_at = cells[DEADLINE], cells[OVERRUN_AT]
        if cells[board.SPENT_AT]:
            self.retire()
            self.spent.set_result(None)
        else:
            self.check()
            if self.killed_for:
                self.retire()
            elif self._stopping is None and 0 < overrun_at <= now and cells[ARMED] and self._overran != position[0]:
                self._overran = position[0]
                self.take_back()

        if now >= self._weighed_at + _SLOW_POLL / 2 and now >= cells[board.BEGAN_AT] + _FAST_POLL and self.busy:
            self._weighed_at, self.peak_memory = now, max(self.peak_memory, gauges.usage(self._runner)[1])
        moved, self._last_position = position != self._last_position, position
        self.moved_at = now if moved else self.moved_at
        if self._stopping is not None or (moved and self.busy):
            self._poll_after(_FAST_POLL)
        elif self.busy:
            self._poll_after(min([_SLOW_POLL, *(moment - now for moment in (deadline, overrun_at) if moment > now)]))
        else:
            self._timer, self.alert = None, False
