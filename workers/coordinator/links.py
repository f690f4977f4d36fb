"""One worker's link: messages in become events for the core, and its actions become messages out.

It also has a local runner's direct lines, and gets a broken link back.
"""

import asyncio
import contextlib
import itertools
import os
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from managers.launch import ManagerError
from workers.coordinator import descriptors
from workers.coordinator.admission import Admission, Arrival, Contact, Pass
from workers.coordinator.core.absences import Absences
from workers.coordinator.core.failover import Handover, first_number
from workers.coordinator.core.membership import Membership
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.workers import Worker, WorkerState
from workers.coordinator.loop import IoLoop
from workers.coordinator.metering.meter import Meter, item_of
from workers.coordinator.peers import Peer, References, SessionPeer
from workers.net import listening, unix
from workers.net.addresses import parse_address
from workers.net.link import Link
from workers.net.resumable import ResumableLink, silence_limit, was_hung_up
from workers.observe import reports
from workers.protocol import messages, requests
from workers.protocol.calls import Call
from workers.protocol.codec import Decoder, Encoder, Message
from workers.protocol.frames import CALLS, CONTROL, SERVICE, ProtocolError
from workers.protocol.parcel import Ref

# A local runner's direct line: a socket that goes past the supervisor, for calls that need no watching.
# It saves two process switches in a round trip, and most copies of an array. It is only ever a quicker way: a runner
# without one gets the same calls through its supervisor. A runner that uses channels gets a second one for those.


class DirectLine:
    """A Unix socket between the coordinator and one local runner."""

    def __init__(self, io: IoLoop, receiver: Callable[[memoryview], None], broken: Callable[[str], None]) -> None:
        self._io, self._receiver, self._broken = io, receiver, broken
        self._listener: socket.socket | None = None
        self._connection: socket.socket | None = None
        self.link: Link | None = None
        self.ticket = 0
        """The ticket of the last call that was sent on the line."""

    def offer(self) -> tuple[bytes, int] | None:
        """Start listening, and return what the runner needs to dial. None if no socket can be had."""
        with contextlib.suppress(OSError):
            self._listener = unix.listen()
            if descriptors.can_spare(self._listener.fileno()):
                return self._listener.getsockname(), os.getpid()
        self.close()
        return None

    def accept(self, pid: int) -> bool:
        """Accept the runner with this process id, which has had the offer. Returns whether it had dialled."""
        listener, self._listener = self._listener, None
        if listener is not None:
            with listener:
                self._connection = unix.accept(listener, pid)
            if self._connection is not None:
                self._io.spawn(self._attach(self._connection))
        return self._connection is not None

    async def _attach(self, connection: socket.socket) -> None:
        self.link = await Link.over(connection)
        self.link.receive_with(self._receiver)
        self.link.closed.add_done_callback(lambda closed: self._ended(closed.result()))
        if self._connection is None:
            self.close()

    def _ended(self, failure: Exception | None) -> None:
        self.close()
        if failure is not None and not isinstance(failure, ConnectionError):  # a death is the supervisor's to report
            self._broken(f"the driver could not use its link: {failure!r}")

    def catch_up(self) -> None:
        """Hear all that the runner has written so far."""
        if self.link is not None:
            self.link.read_all_now()

    def open_descriptors(self) -> list[int]:
        return [sock.fileno() for sock in (self._listener, self._connection) if sock and sock.fileno() >= 0]

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        if self.link is not None:
            self.link.abort()
        self._listener = self._connection = self.link = None


# Getting one worker's link back: its session's secret admits it, and one that was dialled is dialled again.

_DIAL_SECONDS, _PAUSE = 2.0, 0.25
_GRACE_AFTER_CLOSE = 2.0
"""Seconds for a worker to return after a close. Both ends learn at once of a link that a tunnel or proxy closes."""
_GRACE_AFTER_RESET = 6.0
"""Seconds for a worker to return after a reset.

A reset may reach one end only, and the other learns of it from its next probe. A relay passes it on as a close.
"""


class Relinker:
    def __init__(
        self,
        worker: Worker,
        link: ResumableLink,
        contact: Contact,
        io: IoLoop,
        admission: Admission,
        absences: Absences,
    ) -> None:
        self._worker, self._io, self._admission, self._absences = worker, io, admission, absences
        self.link, self._route = link, contact.route
        self._own_host = None if link.present is None else _own_host(link.present)
        self._dialling: asyncio.Task[None] | None = None
        self._wants_link = False
        is_local = self._route.kind == "loopback"
        self._pass = Pass(contact.session_secret, is_local, self._resume, lambda _: None)
        admission.expect(self._pass)
        self.link.on_break = self._broke
        self.link.closed.add_done_callback(lambda _: self._end())
        self.link.break_when_silent(silence_limit(absences.liveness, absences.lease))

    def is_cut_off(self) -> bool:
        if self._worker.allocation.launch.is_cut_off():
            return True
        return self._own_host is not None and listening.has_left_network(self._own_host)

    def redial(self) -> None:
        if self._route.kind == "reverse":
            self._wants_link = True
            if self._dialling is None or self._dialling.done():
                self._dialling = self._io.spawn(self._keep_dialling())

    def _broke(self) -> None:
        self.redial()
        if was_hung_up(self.link.failure):
            self._absences.hung_up(self._worker, self._grace(), self._admission.is_busy)
        else:
            self._absences.went_silent(self._worker)

    def _grace(self) -> float:
        if self.link.failure is not None or self._own_host is None:
            return _GRACE_AFTER_RESET
        return 0 if self._route.kind == "loopback" else _GRACE_AFTER_CLOSE

    def _resume(self, arrival: Arrival) -> None:
        self._own_host, self._wants_link = _own_host(arrival.link), False
        self.link.resume_on(arrival.link)
        if not self.link.closed.done():
            self._absences.came_back(self._worker)

    async def _keep_dialling(self) -> None:
        (endpoint,) = parse_address(self._route.address)
        while self._wants_link:
            with contextlib.suppress(OSError, ManagerError):
                sock = await self._io.blocking(self._worker.allocation.launch.dial, *endpoint, _DIAL_SECONDS)
                await self._admission.take(sock, self._route) if self._wants_link else sock.close()
            await asyncio.sleep(_PAUSE)
            if not self.link.is_broken and not self._worker.silent_checks:  # the old link has spoken again
                self._wants_link = False

    def _end(self) -> None:
        self._wants_link = False
        self._admission.revoke(self._pass)


def _own_host(link: Link) -> str | None:
    """This machine's address on the link. None if it comes through a relay, or has closed already."""
    with contextlib.suppress(OSError):
        if link.socket.family in (socket.AF_INET, socket.AF_INET6):
            return str(link.socket.getsockname()[0]).removeprefix("::ffff:")
    return None


# The link

_URGENT = (messages.INTERRUPT, messages.LEAVE, messages.PREEMPT, messages.PROBE, messages.DUMP)
"""The commands that go ahead of any large payload that is still being written."""


class Runners(Protocol):
    """Whoever is to hear of a worker's runners."""

    def serve(self, peer: Peer, request: requests.Request) -> asyncio.Future[Any]: ...
    def runner_came(self, link: "WorkerLink") -> None: ...
    def runner_went(self, link: "WorkerLink") -> None: ...


class WorkerLink:
    peer: SessionPeer
    """The present runner."""
    direct: DirectLine
    channel_line: DirectLine | None = None
    """The runner's second direct line, for channels. See `workers.worker.channel_line`."""
    meter: Meter

    def __init__(
        self,
        admission: Admission,
        io: IoLoop,
        placement: Placement,
        membership: Membership,
        absences: Absences,
        driver: Peer,
        runners: Runners,
        may_have_successor: bool,
        worker: Worker,
        link: ResumableLink,
        contact: Contact,
    ) -> None:
        self.worker, self.link, self.contact = worker, link, contact
        self.session_secret, self.route, self.executable = contact
        self._relinker = Relinker(worker, link, contact, io, admission, absences)
        self._io, self._placement, self._membership = io, placement, membership
        self._driver, self._runners, self._may_have_successor = driver, runners, may_have_successor
        self.references = References()
        self._encoder, self._decoder = Encoder(self.references), Decoder(self.references)
        self._splitter = reports.Splitter()
        self._last_caller = None
        self._open_lines: dict[int, int] = {}
        """The ticket of the labelled item whose last line has no end yet, by descriptor."""
        self._has_runner = False
        self._handover: Handover | None = None

    def listen(self) -> None:
        self.link.receive_with(self._receive)
        self.link.closed.add_done_callback(lambda closed: self._closed(closed.result()))

    def send_calls(self, calls: list[Any]) -> None:
        queue, direct = self.worker.queue, self.direct.link
        ticket = queue.last_ticket
        if direct is not None and ticket == queue.solo_ticket and self._may_go_directly(queue.sent[ticket]):
            self.direct.ticket = ticket
            direct.send(self._encoder.encode(CALLS, calls))
        else:
            self.link.send(self._encoder.encode(CALLS, calls))
        if not self.meter.is_busy:
            self.meter.wake()

    def _may_go_directly(self, call: Call) -> bool:
        """Whether the call may go directly. Only the supervisor enforces timeouts, or keeps answers for a successor.

        No successor wants the answer to a call that its script only waits for, as such a call cannot be saved.
        """
        ends_with_us = not self._may_have_successor or (call.spec.awaited and isinstance(call.caller, Peer))
        return ends_with_us and call.spec.timeout is None

    def command(self, *message: Any) -> None:
        self.link.send(self._encoder.encode(CONTROL, [message]), urgent=message[0] in _URGENT)

    def say_whether_set_up(self, is_set_up: bool) -> None:
        if self._may_have_successor:
            self.command(messages.SET_UP, is_set_up)

    def cut(self) -> None:
        self.link.abort()

    def is_cut_off(self) -> bool:
        return self._relinker.is_cut_off()

    def redial(self) -> None:
        self._relinker.redial()

    def set_up_runner(self) -> None:
        self._meet_runner()
        self._runners.runner_came(self)

    def inherit_runner(self, generation: int, find_value: Callable[[int], Ref]) -> None:
        """Take over a runner that an earlier coordinator set up. `find_value` gives a value that it holds, by key."""
        self.references.inherit(first_number(generation), find_value)
        self._decoder.joins_midway = True
        self._meet_runner()
        self.peer.numbers = itertools.count(first_number(generation))
        self._handover = Handover(self.worker, self._placement, generation, self.peer.tell)
        self.redial()

    def _meet_runner(self) -> None:
        self._forget_runner()
        decoder, self._has_runner = Decoder(self.references), True
        self.peer = SessionPeer(self.worker, self._send_service, self._runners.serve, self.references)
        self.direct = DirectLine(self._io, lambda data: self._act_on(self._decode(decoder, data)), self.drop)

    def offer_channel_line(self) -> tuple[bytes, int] | None:
        decoder, peer = Decoder(self.references), self.peer

        def receive(data: memoryview) -> None:
            for _, batch in self._decode(decoder, data):
                for message in batch:
                    peer.hear(message, answer)

        def answer(message: Message) -> None:
            if line.link is not None:
                line.link.send(self._encoder.encode(SERVICE, [message]))

        self._close_channel_line()
        line = self.channel_line = DirectLine(self._io, receive, self.drop)
        return line.offer()

    def accept_channel_line(self) -> bool:
        return self.channel_line is not None and self.channel_line.accept(self.worker.pid)

    @property
    def has_an_answer_under_way(self) -> bool:
        """Whether the runner's word that it waits has overtaken an earlier result. Never during a handover."""
        return self._handover is None and self.peer.asking_call is not self.worker.queue.running

    def _close_channel_line(self) -> None:
        if self.channel_line is not None:
            self.channel_line.close()

    def open_descriptors(self) -> list[int]:
        return [number for line in (self.direct, self.channel_line) if line for number in line.open_descriptors()]

    def drop(self, cause: str) -> None:
        self.worker.drop(cause)

    def _send_service(self, message: Message) -> None:
        self.link.send(self._encoder.encode(SERVICE, [message]))

    def _forget_runner(self) -> None:
        if self._has_runner:
            self._has_runner = False
            self.peer.close()
            self.direct.close()
            self._close_channel_line()
            self._runners.runner_went(self)
            self.references.clear()

    def _closed(self, failure: Exception | None) -> None:
        self._placement.pause(self.worker.queue)
        self.direct.catch_up()
        self._forget_runner()
        self.meter.close()
        self._membership.disconnected(self.worker, failure)

    def _receive(self, data: memoryview) -> None:
        self.worker.silent_checks = 0
        batches = self._decode(self._decoder, data)
        if self.direct.ticket in self.worker.queue.sent:  # no word of the supervisor's may overtake a result
            self.direct.catch_up()
        if self.channel_line is not None and any(lane == SERVICE for lane, _ in batches):  # nor a request another
            self.channel_line.catch_up()
        if self._handover is None:
            self._act_on(batches)
        else:
            self._act_on(self._handover.sift(batches))
            self._handover = None if self._handover.is_over else self._handover

    def _decode(self, decoder: Decoder, data: memoryview) -> list[tuple[int, Sequence[Message]]]:
        try:
            return decoder.feed(data)
        except ProtocolError as error:
            self.drop(f"its link carried something unreadable: {error}")
            return []

    def _act_on(self, batches: Iterable[tuple[int, Sequence[Message]]]) -> None:
        worker, answered = self.worker, self._placement.answered
        for lane, batch in batches:
            if lane == CALLS:
                worker.answers += worker.state is WorkerState.READY
                self.meter.answered(batch)
                for ticket, outcome, payload, seconds, peak_memory in batch:
                    if peak_memory > worker.peak_memory:
                        worker.peak_memory = peak_memory
                    answered(worker.queue, ticket, outcome, payload, seconds)
            else:
                for message in batch:
                    self._hear(*message) if lane == CONTROL else self.peer.hear(message)
        if batches:
            self._placement.fill(worker.queue)
            if not worker.queue.sent:
                self.meter.rest()

    def _hear(self, kind: int, *details: Any) -> None:
        if kind == messages.OUTPUT:
            self._printed(*details)
        elif kind == messages.HANDBACK:
            self._placement.hand_back(self.worker.queue, *details)
        elif kind == messages.RUNNER_DIED:
            self.meter.runner_died(*details[1:])
            self._membership.runner_died(self.worker, *details)
        elif kind == messages.DRAINING:
            self._membership.warned(self.worker, *details)
        elif kind == messages.TIDYING:
            self._membership.tidying(self.worker, *details)
        elif kind == messages.GOODBYE:
            self._membership.said_goodbye(self.worker, *details)
        elif kind in (messages.SAMPLE, messages.STACK):
            self.meter.readings.hear(kind, *details)

    def _printed(self, ticket: int, descriptor: int, data: bytes) -> None:
        pieces = list(self._splitter.feed(data)) if descriptor == 2 else [data]
        text = b"".join(map(reports.as_text, pieces))
        if (call := self.worker.queue.sent.get(ticket)) is not None:
            self._last_caller = call.caller
            call.printed(text)
        if call is not None and call.spec.flags & messages.LABELLED:
            pieces = [self._labelled(one, descriptor, call) if isinstance(one, bytes) else one for one in pieces]
            text = b"".join(map(reports.as_text, pieces))
        elif self._open_lines.pop(descriptor, None):
            pieces, text = [b"\n", *pieces], b"\n" + text
        self._driver.tell(requests.WorkerPrinted(self.worker.id, descriptor, pieces, self._last_caller))
        self.worker.tail.append(text)

    def _labelled(self, data: bytes, descriptor: int, call: Call) -> bytes:
        label, open_line = b"[item %d] " % (item_of(call.spec, 0) or 0), self._open_lines.pop(descriptor, None)
        if not data.endswith(b"\n"):
            self._open_lines[descriptor] = call.ticket
        start = b"" if open_line == call.ticket else label if open_line is None else b"\n" + label
        return start + data[:-1].replace(b"\n", b"\n" + label) + data[-1:]
