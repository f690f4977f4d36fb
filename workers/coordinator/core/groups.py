"""The workers of one `add_workers` call: how many there should be, and ordering more when there are not."""

import asyncio
import bisect
import itertools
from typing import TYPE_CHECKING

from managers.base import ClusterManager
from workers.coordinator.core.launching import Order
from workers.coordinator.core.membership import Worker
from workers.coordinator.loop import Changes
from workers.errors import LaunchError
from workers.observe.notices import notify

if TYPE_CHECKING:
    from workers.client.local import Hub

MAX_FAILURES = 5
"""Replacement gives up after this many failed launches in a row."""
_FIRST_BACKOFF = 0.5
_GATHER = 0.1
"""Workers that are lost together are replaced in one job."""
_numbers = itertools.count(1)


class Fleet:
    def __init__(self, hub: "Hub", manager: ClusterManager, connect_timeout: float) -> None:
        self.hub = hub
        self.manager = manager
        self.connect_timeout = connect_timeout
        self.name = f"group-{next(_numbers)}"
        self.orders: set[Order] = set()
        self.workers: dict[int, Worker] = {}
        self.ids: tuple[int, ...] = ()
        """Those that take work. Any thread may read it."""
        self.changes = Changes()
        self.error: LaunchError | None = None
        """The last failure."""
        self.established = False
        """Whether `add_workers` has returned. Until then a failure is raised, not retried."""
        self.closed = False
        self.adapting: asyncio.Task[None] | None = None
        self.maximum = 0
        """While it adapts."""
        self._owed = 0
        """Workers to order once the back-off ends."""
        self._failures = 0
        self._reorder: asyncio.TimerHandle | None = None
        self._reviewing = False
        self._absence_explained = False

    # Counting

    @property
    def coming(self) -> int:
        starting = sum(worker.state == "starting" for worker in self.workers.values())
        return self._owed + starting + sum(order.expected for order in self.orders)

    @property
    def size(self) -> int:
        """Workers that are here to stay, or coming."""
        return self.coming + sum(worker.counts and worker.state != "starting" for worker in self.workers.values())

    @property
    def may_grow(self) -> bool:
        """Whether work should wait for this group even if it has no worker now."""
        undecided = self.manager.replace and any(worker.counts for worker in self.workers.values())
        returning = any(worker.may_be_requeued for worker in self.workers.values())
        return not self.closed and bool(
            self.coming or undecided or returning or self.adapting or self.manager.open_ended
        )

    @property
    def may_adapt_up(self) -> bool:
        return self.adapting is not None and self.size < self.maximum

    async def wait(self, count: int | None, timeout: float | None) -> None:
        """For `count` workers, or for all that are coming. Raises LaunchError or TimeoutError."""
        earlier_error = self.error if self.established else None

        def enough() -> bool:
            return not self.coming if count is None else len(self.ids) >= count

        def hopeless() -> bool:
            if count is None:
                return self.closed or (self.error is not earlier_error and not self._owed and not self._retries)
            unbounded = self.adapting or any(order.vague for order in self.orders)
            return self.closed or (not unbounded and self.size < count)

        await self.changes.until(lambda: enough() or hopeless(), timeout)
        if hopeless() and not (enough() and (count is not None or (self.ids and self._retries))):
            why = "was closed" if self.closed else f"has only {self.size} of the {count} workers asked for"
            raise self.error if self.error and not self.closed else LaunchError(f"{self.manager!r} {why}.")
        if not enough():
            jobs = [job for order in self.orders for job in order.jobs if job.expected]
            state = f" Job {jobs[0].explain(f'is {jobs[0].status.state.value}')}" if jobs else ""
            wanted = self.size if count is None else count
            raise TimeoutError(
                f"{len(self.ids)} of {wanted} workers of {self.manager!r} joined in {timeout:g} s.{state}"
            )

    @property
    def _retries(self) -> bool:
        return self.established and self._failures < MAX_FAILURES and bool(self.manager.replace or self.adapting)

    def explain_absence(self) -> None:
        """Work waits, and there is no worker. Launches say by themselves why; this is for workers started by hand."""
        jobs = [job for order in self.orders for job in order.jobs if job.open_ended]
        if jobs and not self._absence_explained:
            self._absence_explained = True
            notify(f"work is waiting for a worker. Start one with: {jobs[0].launch.command}")

    # Growing and shrinking

    def order(self, count: int | None) -> None:
        self.orders.add(Order(self, count, elastic=self.adapting is not None))

    def scale(self, count: int) -> None:
        surplus = self.size - count
        if surplus < 0:
            if self._failures and self._retries:
                self._owe(-surplus)
            else:
                self._failures = 0
                self.order(-surplus)
        else:
            self.shed(surplus, sorted(self.workers.values(), key=lambda worker: (worker.busy, -worker.id)))
        self.changed()

    def shed(self, count: int, workers: list[Worker]) -> None:
        """Be rid of `count` workers: first those not here yet, then these. Busy ones finish their call."""
        forgiven = min(count, self._owed)
        self._owed -= forgiven
        count -= forgiven
        for order in list(self.orders):
            count -= order.give_up(count) if count else 0
        for worker in [worker for worker in workers if worker.counts][:count]:
            worker.dismiss("its group was scaled down", at_once=False)

    async def close(self, why: str) -> None:
        self.closed = True
        self.stop_adapting()
        self._owed = 0
        for worker in list(self.workers.values()):
            worker.dismiss(why, at_once=True)
        for order in list(self.orders):
            order.close()
        self.changed()
        await self.changes.until(lambda: not self.orders and not self.workers)
        self.hub.forget_fleet(self)

    def stop_adapting(self) -> None:
        if self.adapting is not None:
            self.adapting.cancel()
            self.adapting = None

    # What orders and workers report

    def admit(self, worker: Worker) -> None:
        self.workers[worker.id] = worker
        self._absence_explained = False
        self.hub.admit(worker)

    def list_worker(self, worker: Worker, listed: bool) -> None:
        at = bisect.bisect_left(self.ids, worker.id)
        present = self.ids[at : at + 1] == (worker.id,)
        if listed != present:
            self.ids = self.ids[:at] + (worker.id,) * listed + self.ids[at + present :]
        self.changed()

    def establish(self) -> None:
        self.established = True
        if self.error is not None:  # enough workers came for add_workers to return, but not all
            notify(str(self.error))

    def proved_itself(self) -> None:
        self._failures = 0

    def shrank(self, count: int, *, replaceable: bool) -> None:
        if replaceable and self.manager.replace and self._failures < MAX_FAILURES and not self.closed:
            self._owe(count)

    def launch_failed(
        self, order: Order, count: int, reason: str, cause: Exception | None = None, *, replaceable: bool = True
    ) -> None:
        if self.closed:
            return
        error = LaunchError(f"Could not start {count} worker{'s' * (count != 1)} of {self.manager!r}: {reason}")
        error.__cause__ = cause
        if not order.failed:
            order.failed = True
            self._failures += 1
            self.error, self.hub.last_failed = error, self
            if self._failures >= MAX_FAILURES and (self.manager.replace or self.adapting):
                self.error = LaunchError(f"Gave up after {MAX_FAILURES} failed launches in a row. {error}")
                self._owed = 0
                self.stop_adapting()
            if self.established:
                notify(str(self.error))
        if self.established:
            self.shrank(count, replaceable=replaceable)
        self.changed()

    def changed(self) -> None:
        if not self._reviewing:  # once per turn of the loop, however many workers changed
            self._reviewing = True
            self.hub.io.loop.call_soon(self._review)

    def _review(self) -> None:
        self._reviewing = False
        self.changes.announce()
        self.hub.dispatcher.review()

    def _owe(self, count: int) -> None:
        self._owed += count
        if self._reorder is None:
            delay = _FIRST_BACKOFF * 2 ** (self._failures - 1) if self._failures else _GATHER
            self._reorder = self.hub.io.loop.call_later(delay, self._pay)

    def _pay(self) -> None:
        self._reorder = None
        count, self._owed = self._owed, 0
        if count:
            self.order(count)
