"""One worker as the driver sees it: its link, its state, and what to say when it is lost."""

import asyncio
import contextvars
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from managers.launch import Ending, State, Status
from workers.client.output import WorkerOutput
from workers.coordinator.core.allocations import Job
from workers.coordinator.core.queues import Seat
from workers.coordinator.direct_line import DirectLine
from workers.coordinator.peers import ServiceLine
from workers.coordinator.references import Holdings
from workers.errors import CallTimeout, WorkerLost
from workers.net.link import Link
from workers.observe.notices import notify
from workers.observe.tail import Tail, quote
from workers.protocol import messages
from workers.protocol.calls import Fault
from workers.protocol.codec import Decoder, Encoder, Message
from workers.protocol.frames import CALLS, CONTROL, ProtocolError
from workers.protocol.handshake import WorkerIdentity

if TYPE_CHECKING:
    from workers.client.local import Hub
    from workers.coordinator.core.launching import Order

_LEAVE_SECONDS = 3.0
_INQUIRY_SECONDS = 2.5
"""How long a scheduler gets to say why a worker vanished, before its calls are failed anyway."""
_CANCELLED_GRACE = 3.0
_PROVEN_AFTER = 10.0
_SLOW_START = 30.0
_NOT_THE_WORK = (Ending.CANCELLED, Ending.TIME_LIMIT, Ending.PREEMPTED, Ending.NODE_FAILURE, Ending.LOGIN_LOST)


class Worker:
    def __init__(self, hub: "Hub", order: "Order", job: Job, slot: int, link: Link, identity: WorkerIdentity) -> None:
        self.id = hub.next_worker_id()
        self.hub, self.order, self.job, self.identity = hub, order, job, identity
        self.state = "starting"
        """Then "ready" and "restarting" by turns, maybe "draining", and at last "removed" or "lost"."""
        self.pid = self.restarts = self.peak_memory = self.silent_checks = 0
        self.counts = True
        """Whether it counts towards its group's size: not once it has been dismissed, or has a successor."""
        self.may_be_requeued = False
        self.tail = Tail()
        self.seat = Seat(self.id, order.fleet.name, self._send_calls, self._drained)
        self.holdings = Holdings()
        self.line = ServiceLine(self)
        self.direct = self._new_direct_line()
        self.route = hub.gate.routes[link]
        self._slot, self.link = slot, link
        self._encoder, self._decoder = Encoder(self.holdings), Decoder(self.holdings)
        self._output = WorkerOutput(hub.logs, self.id, identity.host)
        self._last_caller = contextvars.copy_context()
        self._joined_at = time.monotonic()
        self._served = self._dismissed = self._unfit = False
        self._cause: str | None = None
        """Why it is going, as far as that is known without asking the scheduler."""
        self._fault = Fault.SUSPECT

    def __str__(self) -> str:
        return f"Worker {self.id} on {self.identity.host} (job {self.job.launch.job_id})"

    @property
    def busy(self) -> bool:
        return self.id not in self.hub.dispatcher.idle

    @property
    def link_closed(self) -> bool:
        return self.link.closed.done()

    def begin(self, heartbeat: float, liveness: float) -> None:
        self.command(messages.WELCOME, heartbeat, liveness)
        self.link.receive_with(self._receive)
        self.hub.io.spawn(self._await_the_end())
        reminder = self.hub.io.loop.call_later(_SLOW_START, self._explain_slow_start)
        self.link.closed.add_done_callback(lambda _: reminder.cancel())

    def _explain_slow_start(self) -> None:
        if self.state == "starting":
            notify(f"{self} has connected, and is still receiving files or replaying everywhere calls.")

    def send(self, lane: int, batch: list[Any]) -> None:
        self.link.send(self._encoder.encode(lane, batch))

    def _send_calls(self, calls: list[Any]) -> None:
        seat, link = self.seat, self.direct.link
        ticket = seat.last_ticket
        if link is not None and ticket == seat.solo_ticket and seat.flights[ticket].timeout is None:
            self.direct.ticket = ticket
        else:
            link = self.link
        link.send(self._encoder.encode(CALLS, calls))

    def _new_direct_line(self) -> DirectLine:
        decoder = Decoder(self.holdings)
        return DirectLine(self.hub.io, lambda data: self._act_on(self._decode(decoder, data)), self.drop)

    def command(self, *message: Any) -> None:
        self.send(CONTROL, [message])

    def set_state(self, state: str) -> None:
        self.state = state
        self.order.fleet.list_worker(self, state in ("ready", "restarting"))

    # What it says

    def _receive(self, data: memoryview) -> None:
        self.silent_checks = 0
        batches = self._decode(self._decoder, data)
        if self.direct.ticket in self.seat.flights:  # no word of the supervisor's may overtake a result
            self.direct.catch_up()
        self._act_on(batches)

    def _decode(self, decoder: Decoder, data: memoryview) -> list[tuple[int, Sequence[Message]]]:
        try:
            return decoder.feed(data)
        except ProtocolError as error:
            self.drop(f"its link carried something unreadable: {error}")
            return []

    def _act_on(self, batches: list[tuple[int, Sequence[Message]]]) -> None:
        dispatcher, seat = self.hub.dispatcher, self.seat
        for lane, batch in batches:
            if lane == CALLS:
                self._served |= self.state == "ready"
                for ticket, outcome, payload, seconds, peak_memory in batch:
                    if peak_memory > self.peak_memory:
                        self.peak_memory = peak_memory
                    dispatcher.answered(seat, ticket, outcome, payload, seconds)
            else:
                for message in batch:
                    self._hear(message) if lane == CONTROL else self.line.hear(message)
        if batches:
            dispatcher.fill(seat)

    def _hear(self, message: Message) -> None:
        kind, *details = message
        if kind == messages.OUTPUT:
            self._printed(*details)
        elif kind == messages.HANDBACK:
            self.hub.dispatcher.hand_back(self.seat, *details)
        elif kind == messages.RUNNER_DIED:
            self._runner_died(*details)
        elif kind == messages.DRAINING:
            self._draining(*details)
        elif kind == messages.GOODBYE and not self._dismissed:
            self._cause, self._fault = details[0], Fault.SUSPECT if details[1] else Fault.NOBODY

    def _printed(self, ticket: int, descriptor: int, data: bytes) -> None:
        if (task := self.seat.flights.get(ticket)) is not None:
            self._last_caller = task.caller
        text = self._output.write(descriptor, data, self._last_caller)
        self.tail.append(text)
        if task is not None:
            task.printed(text)

    def _runner_died(self, epoch: int, ticket: int, item: int, timed_out: bool, cause: str, peak_memory: int) -> None:
        self.restarts += 1
        self.peak_memory = max(self.peak_memory, peak_memory)
        self._forget_runner()
        self.command(messages.RESUME)
        if self.state == "ready":
            self.set_state("restarting")
        task = self.seat.flights.get(ticket)
        output = quote("Last output", self.tail.text())
        kind: type[Exception]
        if timed_out and task is not None:
            kind, text = CallTimeout, f"The call ran past its timeout of {task.timeout:g} s. {self}: {cause}.{output}"
        else:
            kind, text = WorkerLost, f"{self}: {cause}.{output}"
        fault = Fault.TIMEOUT if timed_out else Fault.NOBODY if self.state == "draining" else Fault.CRASH
        if task is None and not self.seat.flights:
            notify(f"{self}: {cause}, while idle. It has a new runner.")
        self.hub.replay.prepare(self)
        self.hub.dispatcher.runner_died(self.seat, epoch, ticket, item, lambda: kind(text), fault)

    def _forget_runner(self) -> None:
        self.line.reset()
        self.holdings.clear()
        self.direct.close()
        self.direct = self._new_direct_line()

    def _draining(self, cause: str, by_deadline: bool, must_stay: bool) -> None:
        if by_deadline and self.state == "starting":
            self.retire("its job has less time left than warn_before. Ask for a longer time, or a shorter warn_before")
        if self._dismissed:
            return
        self._cause, self._fault = self._cause or cause, Fault.NOBODY
        self.may_be_requeued = must_stay and self.counts
        if not must_stay and self.job.status.ending is not Ending.CANCELLED:  # it will not be back: no need to wait
            self._give_up_place(replaceable=True)
        elif must_stay and self.state != "draining":
            self.hub.io.spawn(self._ask_why_warned())
        self._close_seat(cause)

    async def _ask_why_warned(self) -> None:
        status = await self._inquire()
        if status.ending in (Ending.CANCELLED, Ending.TIME_LIMIT) and not self.link_closed:
            self.command(messages.PREEMPT, _CANCELLED_GRACE, self._cause)  # no reason to sit out the scheduler's wait

    # Leaving

    def dismiss(self, why: str, *, at_once: bool) -> None:
        """The driver's own wish: it is not replaced."""
        self._dismissed, self._cause, self._fault = True, why, Fault.NOBODY
        self.counts = self.may_be_requeued = False
        self._close_seat(why)
        if at_once:
            self._drained()
        else:
            self.command(messages.INTERRUPT, 0)  # no call has this ticket: it only hands back the unstarted ones

    def retire(self, why: str) -> None:
        """It is unfit for work, and that counts as a failed launch."""
        counted, self._unfit = self.counts, True
        self.dismiss(why, at_once=True)
        if counted:
            self.order.fleet.launch_failed(self.order, 1, f"{self} was retired: {why}")

    def drop(self, cause: str) -> None:
        """Cut the link of a worker that cannot be talked to."""
        self._cause = self._cause or cause
        self.link.abort()

    def _close_seat(self, why: str) -> None:
        if not self.seat.paused:
            self.set_state("draining")
            self.hub.dispatcher.close(self.seat, f"{self} takes no new work: {why}.")

    def _drained(self) -> None:
        if not self.may_be_requeued:  # a job that ends by itself in its grace time is not requeued
            self.hub.dispatcher.pause(self.seat)
            self.command(messages.LEAVE)
            timer = self.hub.io.loop.call_later(_LEAVE_SECONDS, self.link.abort)
            self.link.closed.add_done_callback(lambda _: timer.cancel())

    def _give_up_place(self, *, replaceable: bool) -> None:
        if self.counts:
            self.counts = False
            self.order.fleet.shrank(1, replaceable=replaceable)

    async def _inquire(self) -> Status:
        """Ask the manager what is happening to this worker's job, until it knows or time is up."""
        job, io = self.job, self.hub.io
        try:
            async with asyncio.timeout(_INQUIRY_SECONDS):
                await io.blocking(job.launch.expect_change)
                while True:
                    job.status, job.output = await io.blocking(job.look)
                    status = job.status
                    known = status.ending or status.state is State.QUEUED or self._slot in status.exited
                    if known or self.order.loopback or job.open_ended:
                        return status
                    await asyncio.sleep(0.2)
        except TimeoutError:
            return job.status

    async def _await_the_end(self) -> None:
        failure = await self.link.closed
        job, fleet = self.job, self.order.fleet
        expected = self._dismissed or (self.seat.paused and not self.counts)
        self.hub.dispatcher.pause(self.seat)
        self.direct.catch_up()
        self._forget_runner()
        status = Status(State.UNKNOWN) if expected else await self._inquire()
        text = self._obituary(status, failure)
        fault = Fault.NOBODY if status.ending in _NOT_THE_WORK or status.state is State.QUEUED else self._fault

        if self._served or time.monotonic() - self._joined_at > _PROVEN_AFTER:
            if not self._unfit:
                fleet.proved_itself()
        elif self.counts and fault is Fault.SUSPECT and not job.open_ended and self.state == "starting":
            self.counts = False
            fleet.launch_failed(self.order, 1, text)
        if job.workers.get(self._slot) is self:
            del job.workers[self._slot]
            if self.counts and self._may_return(status):
                job.returning[self._slot] = time.monotonic()
            else:
                self._give_up_place(replaceable=status.ending is not Ending.CANCELLED)
        self.counts = self.may_be_requeued = False
        self.set_state("removed" if self._dismissed else "lost")
        if not expected:
            notify(text.partition("\n")[0])
        del fleet.workers[self.id]
        self.hub.bury(self, text)
        self.hub.dispatcher.remove(self.seat, lambda: WorkerLost(text), fault)
        self.order.review()

    def _may_return(self, status: Status) -> bool:
        if status.state is State.ENDED or status.ending in (Ending.CANCELLED, Ending.TIME_LIMIT):
            return False
        stopped = status.ending in (Ending.PREEMPTED, Ending.NODE_FAILURE)
        return self.may_be_requeued or stopped or status.state is State.QUEUED

    def _obituary(self, status: Status, failure: Exception | None) -> str:
        if self._dismissed:
            return f"{self} was removed: {self._cause}."
        if status.ending is Ending.LOGIN_LOST:
            return f"{self} was lost. {status.reason}" + quote("Last output", self.tail.text())
        causes = [self._cause] if self._cause else []
        if status.ending not in (None, Ending.EXITED):
            causes.insert(0, f"its job {_ENDINGS.get(status.ending, status.ending.value)}")
        if not causes:
            broken = f" ({failure})" if failure else ""
            causes = [f"its link closed without a word{broken}: its supervisor was killed, or the connection was cut"]
        text = f"{self} was lost: {'; '.join(causes)}." + (f" The job: {status.reason}" if status.reason else "")
        text += quote("Last output", self.tail.text()) + quote("The job's own output", self.job.output, lines=10)
        return text + (f"\nLikely fix: {status.fix}" if status.fix else "")


_ENDINGS: dict[Ending | None, str] = {Ending.CANCELLED: "was cancelled", Ending.PREEMPTED: "was preempted"}
