"""The shortcut: a lone caller in the coordinator's process writes its call and reads its reply, in the loop's place.

That saves two thread switches, which are half of a round trip. The caller borrows the loop's turn while the loop
sleeps, so the same code runs on the same state, one thread at a time. If anything else is going on, it does not try.
Signal handlers wait meanwhile: one that raised would leave the loop's state torn.
"""

import select
import sys
from collections.abc import Callable, Mapping

from workers.coordinator.core.locality import QUICK, Locality
from workers.coordinator.core.placement import Placement
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.cpython import is_held_by_this_thread
from workers.net.spinning import Spinner
from workers.protocol.calls import Call
from workers.signal_handlers import undisturbed

_WAIT_MS = 2
"""The longest that the loop is kept waiting."""


class Shortcut:
    def __init__(self, io: IoLoop, placement: Placement, locality: Locality, links: Mapping[int, WorkerLink]) -> None:
        self._io, self._placement, self._locality, self._links = io, placement, locality, links
        self._spinner = Spinner()

    def send(self, call: Call) -> bool:
        """False if the call must go through the loop's thread."""
        placement = self._placement
        alone = 0 < len(placement.idle) == len(placement.workers)
        return alone and sys.platform == "linux" and undisturbed(self._borrowing, self._send, call)

    def collect(self, call: Call) -> None:
        """Wait a moment for the call's reply, and deal with it if it comes."""
        queue, placement = call.sent_to, self._placement
        quick = queue is not None and queue.pace < QUICK and queue.last_function == call.spec.function
        if quick and len(placement.idle) == len(placement.workers) - 1:
            undisturbed(self._borrowing, self._collect, call)

    def _send(self, call: Call) -> bool:
        if type(call.spec.target) is not int and self._placement.idle:
            self._locality.favour_the_last_worker(call)
        self._placement.submit(call)
        return True

    def _collect(self, call: Call) -> bool:
        if sys.platform != "linux" or call.sent_to is None or len(call.sent_to.sent) != 1:
            return False
        worker = self._links[call.sent_to.id]
        link = (worker.direct.ticket == call.ticket and worker.direct.link) or worker.link
        if (descriptor := link.idle_descriptor()) < 0:
            return False
        readable = select.poll()
        readable.register(descriptor, select.POLLIN)
        if (other := worker.link.idle_descriptor()) >= 0:  # the reply to a call that prints comes this way
            readable.register(other, select.POLLIN)
        ready = None
        try:
            self._io.epoll.modify(descriptor, 0)  # or the reply would wake the loop as well
            if ready := self._spinner.spin(readable.poll) or readable.poll(_WAIT_MS):
                link.read_now()
        except BaseException as error:  # another thread has raised it in this one
            if ready:  # part of the data may be lost
                worker.drop(f"the driver was interrupted by {error!r} while it read from the link")
            raise
        finally:
            if link.idle_descriptor() >= 0:  # otherwise the loop has just told epoll what it now waits for
                self._io.epoll.modify(descriptor, select.EPOLLIN)
        return True

    def _borrowing(self, work: Callable[[Call], bool], call: Call) -> bool:
        io = self._io
        if is_held_by_this_thread(io.turn):
            return False
        try:
            if not io.turn.acquire(timeout=QUICK) or self._placement.is_closed:
                return False
            io.loop.has_news = False
            return work(call)
        finally:
            if is_held_by_this_thread(io.turn):
                if io.loop.has_news:
                    io.wake()
                io.turn.release()
