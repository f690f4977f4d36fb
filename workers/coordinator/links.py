"""One worker's link: messages in become events for the core, and its actions become messages out."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from workers.coordinator.admission import Admission, Contact
from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.core.handover import Handover, first_number
from workers.coordinator.core.workers import Worker, WorkerState
from workers.coordinator.direct_line import DirectLine
from workers.coordinator.loop import IoLoop
from workers.coordinator.metering.meter import Meter
from workers.coordinator.peers import Peer, SessionPeer
from workers.coordinator.references import References
from workers.coordinator.relinking import Relinker
from workers.net.resumable import ResumableLink
from workers.observe import reports
from workers.protocol import messages, requests
from workers.protocol.codec import Decoder, Encoder, Message
from workers.protocol.frames import CALLS, CONTROL, SERVICE, ProtocolError
from workers.protocol.handshake import cookie_name
from workers.protocol.parcel import Ref

_URGENT = (messages.INTERRUPT, messages.LEAVE, messages.PREEMPT, messages.PROBE, messages.DUMP)
"""These go ahead of any large payload that is still being written."""


class Runners(Protocol):
    """Whoever is to hear of a worker's runners."""

    def serve(self, peer: Peer, request: requests.Request) -> asyncio.Future[Any]: ...
    def runner_came(self, link: "WorkerLink") -> None: ...
    def runner_went(self, link: "WorkerLink") -> None: ...


class WorkerLink:
    peer: SessionPeer
    """The present runner."""
    direct: DirectLine
    meter: Meter

    def __init__(
        self,
        worker: Worker,
        link: ResumableLink,
        contact: Contact,
        admission: Admission,
        io: IoLoop,
        core: ClusterCore,
        driver: Peer,
        runners: Runners,
    ) -> None:
        self.worker, self.link, self.contact = worker, link, contact
        self.session_secret, self.route, self.executable = contact
        self.session_id = cookie_name(self.session_secret)
        self._relinker = Relinker(worker, link, contact, io, admission, core.membership.absences)
        self._io, self._placement, self._membership = io, core.placement, core.membership
        self._driver, self._runners = driver, runners
        self.references = References()
        self._encoder, self._decoder = Encoder(self.references), Decoder(self.references)
        self._splitter = reports.Splitter()
        self._last_caller = None
        self._has_runner = False
        self._handover: Handover | None = None

    def listen(self) -> None:
        self.link.receive_with(self._receive)
        self.link.closed.add_done_callback(lambda closed: self._closed(closed.result()))

    def send_calls(self, calls: list[Any]) -> None:
        queue, direct = self.worker.queue, self.direct.link
        ticket = queue.last_ticket
        if direct is not None and ticket == queue.solo_ticket and queue.sent[ticket].spec.timeout is None:
            self.direct.ticket = ticket
            direct.send(self._encoder.encode(CALLS, calls))
        else:
            self.link.send(self._encoder.encode(CALLS, calls))
        if not self.meter.is_busy:
            self.meter.wake()

    def command(self, *message: Any) -> None:
        self.link.send(self._encoder.encode(CONTROL, [message]), urgent=message[0] in _URGENT)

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
        """An earlier coordinator set it up, and may have given it values. `find_value` gives one by its key."""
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

    def drop(self, cause: str) -> None:
        self.worker.drop(cause)

    def _send_service(self, message: Message) -> None:
        self.link.send(self._encoder.encode(SERVICE, [message]))

    def _forget_runner(self) -> None:
        if self._has_runner:
            self._has_runner = False
            self.peer.close()
            self.direct.close()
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
        if (call := self.worker.queue.sent.get(ticket)) is not None:
            self._last_caller = call.caller
        self._driver.tell(requests.Output(self.worker.id, descriptor, pieces, self._last_caller))
        self.worker.tail.append(text := b"".join(map(reports.as_text, pieces)))
        if call is not None:
            call.printed(text)
