"""One request to a manager, from submission until its last job is gone."""

import asyncio
import os
import socket
import time
from typing import TYPE_CHECKING

from managers.launch import Ending, ManagerError, Request, State, Status
from workers.client.code import Shipment
from workers.coordinator import bootstrap, descriptors
from workers.coordinator.admission import Route
from workers.coordinator.core.allocations import Job
from workers.coordinator.core.membership import Worker
from workers.coordinator.core.wait_notices import WaitNotices
from workers.coordinator.reverse import dial_announced
from workers.net.link import Link
from workers.observe.notices import notify
from workers.protocol.handshake import WorkerIdentity
from workers.state.description import Part
from workers.state.watcher import watcher

if TYPE_CHECKING:
    from workers.coordinator.core.groups import Fleet

_FIRST_POLL, _LAST_POLL = 0.05, 0.5


class Order:
    def __init__(self, fleet: "Fleet", count: int | None, *, elastic: bool) -> None:
        self.fleet = fleet
        self.count = count
        self.cookie = os.urandom(32).hex()
        self.loopback = fleet.manager.loopback
        self.jobs: list[Job] = []
        self.shipment: Shipment | None = None
        self.state: Part
        """The driver's at the launch, which the workers' own surroundings stand for."""
        self.failed = False
        self._hub = fleet.hub
        self._elastic = elastic
        self._refusal = ""
        self._closed = False
        self._watching: asyncio.Task[None] | None = None
        self._cancelling: list[asyncio.Task[None]] = []
        self._hub.gate.expect(self)
        self.submitted = False
        self._submission = self._hub.io.spawn(self._submit())

    @property
    def expected(self) -> int:
        """Workers yet to join. At least this many, while the order is `vague`."""
        if self._closed:
            return 0
        return sum(job.expected for job in self.jobs) if self.submitted else self.count or self.fleet.manager.n or 1

    @property
    def vague(self) -> bool:
        return not self._closed and (
            not self.submitted or any(job.size is None and not job.retired for job in self.jobs)
        )

    @property
    def cancelling(self) -> bool:
        return not all(task.done() for task in self._cancelling)

    # Submitting

    async def _submit(self) -> None:
        manager = self.fleet.manager
        slow = self._hub.io.loop.call_later(10, notify, f"still submitting {manager!r}...")
        try:
            launching = self._hub.io.blocking(self._launch)
            if not self.loopback:
                self._hub.gate.prepare_tls()
            self.jobs = await launching
        except Exception as error:
            lost, self._closed = self.expected, True
            reason = str(error) if isinstance(error, ManagerError | OSError) else repr(error)
            self.fleet.launch_failed(self, lost, reason, None if isinstance(error, ManagerError) else error)
        finally:
            slow.cancel()
            self.submitted = True
        self.review()

    def _launch(self) -> list[Job]:
        hub, manager = self._hub, self.fleet.manager
        if shortage := descriptors.make_room(self.expected):
            raise ManagerError(shortage)
        self.shipment = Shipment(manager.include) if manager.include else None
        request = Request(
            name=f"workers-{os.urandom(6).hex()}",
            args=bootstrap.ARGS,
            # Longer than the driver waits, so that it is the driver that reports, knowing both directions.
            secret=self.cookie
            if manager.open_ended
            else bootstrap.secret(manager, self.cookie, self.fleet.connect_timeout + 30),
            listen=lambda: hub.gate.address(loopback=self.loopback),
            accept=self._accept,
            count=self.count,
            elastic=self._elastic,
            log_dir=hub.logs.folder,
        )
        if not (launches := manager.launch(request)):
            raise ManagerError("it launched nothing.")
        if not self.fleet.established:
            hub.code.follow()
        self.state = watcher.current()
        return [Job(launch, open_ended=manager.open_ended) for launch in launches]

    def _accept(self, sock: socket.socket) -> None:
        if not self._hub.io.soon(self._hub.gate.take, sock, Route("relay")):
            sock.close()

    # Joining

    def welcome(self, link: Link, identity: WorkerIdentity) -> None:
        if not self.submitted:  # quicker than its own submission
            self._submission.add_done_callback(lambda _: self.welcome(link, identity))
            return
        named = [job for job in self.jobs if job.launch.job_id == identity.job]
        for job in sorted(named or self.jobs, key=lambda job: not job.expected):
            if not self._closed and (slot := job.seat(identity.slot, identity.siblings)) is not None:
                former = job.workers.get(slot)
                job.workers[slot] = worker = Worker(self._hub, self, job, slot, link, identity)
                self.fleet.admit(worker)
                if job.status.state is not State.RUNNING and not (self.loopback or job.open_ended):
                    job.status = Status(State.RUNNING)
                    self._hub.io.blocking(job.note_start)
                if former is not None:
                    former.drop("its job was restarted")
                return
        link.close()

    def refused(self, reason: str) -> None:
        self._refusal = reason

    # Watching

    def review(self) -> None:
        """Call after any change: cancels the jobs that are of no more use, and watches those that owe workers."""
        for job in self.jobs:
            if not job.retired and not job.workers and (self._closed or not (job.expected or job.open_ended)):
                job.retired = True
                job.awaited, job.returning = set(), {}
                self._cancelling.append(self._hub.io.spawn(self._cancel(job)))
        if self.submitted and self.expected and (self._watching is None or self._watching.done()):
            self._watching = self._hub.io.spawn(self._watch())
        if self.submitted and all(job.retired for job in self.jobs):
            self._hub.gate.revoke(self)
            if not self.cancelling:
                self.fleet.orders.discard(self)
        self.fleet.changed()

    def give_up(self, count: int) -> int:
        """Stop waiting for up to `count` workers. Returns how many that was."""
        dropped = 0
        for job in reversed(self.jobs):
            for slot in sorted(job.awaited | job.returning.keys(), reverse=True)[: count - dropped]:
                job.awaited.discard(slot)
                job.returning.pop(slot, None)
                dropped += 1
        self.review()
        return dropped

    def close(self) -> None:
        """Its jobs are cancelled as soon as their workers are gone, and the submission has returned."""
        self._closed = True
        self.review()

    async def _cancel(self, job: Job) -> None:
        try:
            await self._hub.io.blocking(job.launch.cancel)
        except Exception as error:
            notify(f"could not cancel {job.launch.job_id}: {error}")
        self._hub.io.loop.call_soon(self.review)

    async def _watch(self) -> None:
        notices = WaitNotices(self.fleet.manager)
        pause, before = _FIRST_POLL, time.monotonic()
        while not await self.fleet.changes.until(lambda: not self.expected, pause):
            jobs = [job for job in self.jobs if job.expected]
            looks: list[tuple[Status, str]] = await self._hub.io.blocking(list, map(Job.look, jobs))
            now = time.monotonic()
            elapsed = min(now - before, 2 * _LAST_POLL + 1)  # a stall of this process is not the job's fault
            for job, (status, output) in zip(jobs, looks, strict=True):
                job.status, job.output = status, output
                if status.state is not State.UNKNOWN:
                    job.running_for = job.running_for + elapsed if status.state is State.RUNNING else 0.0
                if not self._closed:
                    self._judge(job)
            notices.update([job for job in jobs if job.expected])
            pause, before = min(1.5 * pause, _LAST_POLL), now
            self.review()

    def _judge(self, job: Job) -> None:
        cancelled = job.status.ending is Ending.CANCELLED
        if gone := job.settle_returning():
            self.fleet.shrank(gone, replaceable=not cancelled)
        failed, what_happened = job.failed_slots(self.fleet.connect_timeout)
        if failed:
            job.awaited -= failed
            reason = job.explain(what_happened)
            if self._refusal and self._refusal not in reason:
                reason += f"\nThe driver refused a worker: {self._refusal}"
            self.fleet.launch_failed(self, len(failed), f"job {reason}", replaceable=not cancelled)
        elif job.awaited and not self.loopback:
            dial_announced(job, self._hub.io, self._hub.gate)
