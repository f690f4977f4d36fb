"""Getting one worker's link back: its session's secret admits it, and one that was dialled is dialled again."""

import asyncio
import contextlib
import socket

from managers.launch import ManagerError
from workers.coordinator.admission import Admission, Arrival, Contact, Pass
from workers.coordinator.core.absences import Absences
from workers.coordinator.core.workers import Worker
from workers.coordinator.loop import IoLoop
from workers.net import own_network
from workers.net.addresses import parse_address
from workers.net.link import Link
from workers.net.resumable import ResumableLink, was_hung_up
from workers.net.silence import silence_limit

_DIAL_SECONDS, _PAUSE = 2.0, 0.25
_GRACE_AFTER_CLOSE = 2.0
"""Both ends learn at once of a link that a tunnel or a proxy closes."""
_GRACE_AFTER_RESET = 6.0
"""A reset may reach one end only, and the other learns of it from its next probe. A relay passes it on as a close."""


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
        return self._own_host is not None and own_network.is_down(self._own_host)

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
