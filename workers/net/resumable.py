"""A session on an event loop. It is used like a Link, and goes on over a new one when its link breaks."""

import asyncio
import contextlib
import math
import socket
import struct
import sys
from collections.abc import Callable

from workers.net.link import FrameWriter, Link, nothing
from workers.protocol.session import Session, SessionState

# Noticing that no packet at all comes from the other machine, whatever the program there is doing.
# TCP's keepalive does this only while nothing waits to be sent; with data waiting, Linux tries for a quarter of an
# hour. TCP_USER_TIMEOUT would shorten that, but it also ends the link to a suspended program once its buffer is full.
# The kernel of such a program still answers probes, so this looks for probes and data that go unanswered instead.

_SHORTEST_LIMIT, _LONGEST_LIMIT = 2.0, 10.0
_SECOND_LOOK = 1.0
_TCP_INFO = struct.Struct("2xBB48xII80xI")
"""The fields that are read from Linux's `tcp_info`.

They are the unanswered retransmissions and probes, the milliseconds since the last data and the last acknowledgement,
and the packets received.
acknowledgement, and the packets received."""


class Silent(TimeoutError):
    def __init__(self) -> None:
        super().__init__("no packet came")


def silence_limit(liveness: float, lease: float) -> float:
    """Seconds after which a silent link is replaced: early enough that a new one can come before either limit."""
    return max(_SHORTEST_LIMIT, min(_LONGEST_LIMIT, liveness / 4, lease / 4))


def abort_when_silent(link: Link, limit: float) -> None:
    """Have the link aborted once no packet has come for `limit` seconds.

    Other systems than Linux have only the keepalives, and their own timeouts while data waits.
    """
    if link.socket.family not in (socket.AF_INET, socket.AF_INET6):
        return
    idle = max(1, int(limit / 3))
    keepalive = {"TCP_KEEPIDLE": idle, "TCP_KEEPALIVE": idle, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": math.ceil(limit)}
    for name, value in keepalive.items():
        with contextlib.suppress(AttributeError, OSError):
            link.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    if sys.platform != "linux":
        return
    loop = asyncio.get_running_loop()
    timer: asyncio.Handle

    def check(packets_before: int, heard_at: float, was_unanswered: bool) -> None:
        nonlocal timer
        try:
            report = link.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        except OSError:  # it is closed
            return
        resent, probes, since_data, since_ack, packets = _TCP_INFO.unpack(report.ljust(_TCP_INFO.size, b"\0"))
        now = loop.time()
        heard_at = max(heard_at, now - min(since_data, since_ack) / 1000)
        # The probes of a full buffer are up to two minutes apart, and the answer to the last may be on its way.
        is_unanswered = bool(resent or probes)
        if (left := heard_at + limit - _SECOND_LOOK - now) > 0:
            timer = loop.call_later(left, check, packets, heard_at, False)
        elif was_unanswered and is_unanswered and packets == packets_before:
            link.reset(Silent())
        else:
            timer = loop.call_later(_SECOND_LOOK, check, packets, heard_at, is_unanswered)

    timer = loop.call_soon(check, -1, -math.inf, False)
    link.closed.add_done_callback(lambda _: timer.cancel())  # or it would keep the link in memory


# The session

_JOINED_BELOW = 64 << 10
_OVER = (SessionState.CLOSING, SessionState.ENDED)
_HANG_UPS = ConnectionError if sys.platform == "win32" else (ConnectionResetError, BrokenPipeError)
"""The errors that mean that the other end hung up. Except on Windows, an "aborted" one was ended by this machine."""


def was_hung_up(failure: Exception | None) -> bool:
    """Whether a packet ended the link. Then the network worked, and the program at the other end may have died."""
    return failure is None or isinstance(failure, _HANG_UPS)


class ResumableLink(FrameWriter):
    """A session over one link after another. Its owner finds the new links, and calls `abort` to give up."""

    def __init__(self, link: Link | None, *, successor: int = 0) -> None:
        """A successor gives its generation in place of a link."""
        super().__init__()
        self._session = Session(successor=successor)
        self._link = link
        self._receiver: Callable[[memoryview], None]
        self._silence_limit: float | None = None
        self.failure: Exception | None = None
        """What broke the last link, while there is no new one. None for a plain end of input."""
        self.on_break: Callable[[], None] = nothing
        self.on_successor: Callable[[int], None] = lambda generation: None
        """Called before the first bytes of a successor at the other end."""
        self.closed: asyncio.Future[Exception | None] = self._loop.create_future()
        """A future that is done when the session is over, not when a link breaks."""

    @property
    def present(self) -> Link | None:
        return self._link

    @property
    def is_broken(self) -> bool:
        return self._session.state is SessionState.BROKEN

    def receive_with(self, receiver: Callable[[memoryview], None]) -> None:
        """From now on `receiver` gets all that arrives. Call this only once."""
        self._receiver = receiver
        if self._link is not None:
            self._listen_to(self._link)

    def break_when_silent(self, limit: float) -> None:
        """Give up on this link, and on each later one, once no packet has come for `limit` seconds."""
        self._silence_limit = limit
        if self._link is not None:
            abort_when_silent(self._link, limit)

    def resume_on(self, link: Link) -> None:
        """Go on over a new link, even if the old one still seems to work.

        The other end must have proved that it owns this session.
        """
        if self._is_closing():
            link.close()
            return
        if self._link is not None:
            self._link.reset(Silent())
            self._session.link_broke()
        self._link, self.failure = link, None
        link.write(self._session.resume())
        if self._silence_limit is not None:
            abort_when_silent(link, self._silence_limit)
        self._listen_to(link)

    def idle_descriptor(self) -> int:
        return -1 if self._link is None else self._link.idle_descriptor()

    def read_now(self) -> int:
        return 0 if self._link is None else self._link.read_now()

    def set_reading(self, reading: bool) -> None:
        """Pause or resume the other end. Up to a window of bytes may still come after a pause."""
        self._session.withhold(not reading)
        if self._session.owes_reply:
            self._reply()

    def close(self) -> None:
        """End the session, after all that was written. It is closed once the other end is told and has hung up."""
        if self._link is not None and self._session.state is SessionState.OPEN:
            self._reply()
            self._link.write(self._session.close())
        elif not self._is_closing():
            self.abort()

    def abort(self) -> None:
        if self._session.state is not SessionState.ENDED:
            last_word = self._session.end()
            if self._link is not None:
                self._link.write(last_word)
        if self._link is not None:
            self._link.abort()
        self._link, self.on_relief, self.on_break = None, nothing, nothing
        self._backlog.clear()
        if not self.closed.done():
            self.closed.set_result(self.failure)

    def _is_closing(self) -> bool:
        return self._session.state in _OVER

    def _put(self, piece: bytes | memoryview) -> None:
        link, session = self._link, self._session
        parts = session.send(piece)
        if link is not None:
            for part in parts:
                link.write(part)
        if session.is_full or (link is not None and link.congested):
            self.congested = True

    def _listen_to(self, link: Link) -> None:
        link.on_relief = self._check_congestion
        link.closed.add_done_callback(lambda closed: self._lost(link, closed.result()))
        link.receive_with(lambda data: self._receive(data) if link is self._link else None)

    def _receive(self, data: memoryview) -> None:
        session = self._session
        try:
            generation, pieces = session.generation, session.feed(data)
            if session.generation != generation:
                self.on_successor(session.generation)
            if len(pieces) > 1 and len(data) < _JOINED_BELOW:  # messages that came together are dealt with together
                pieces = [memoryview(b"".join(pieces))]
            for piece in pieces:
                self._receiver(piece)
        except Exception as error:  # these bytes count as received, so no new link would bring them again
            self.failure = error
            self.abort()
            raise
        if session.owes_reply:
            self._reply()
        if session.state is SessionState.ENDED:
            self.abort()
        elif self.congested:
            self._check_congestion()

    def _reply(self) -> None:
        if self._link is not None:
            for piece in self._session.replies():
                self._link.write(piece)

    def _check_congestion(self) -> None:
        if self.congested and not self._session.is_full and not (self._link and self._link.congested):
            self._relieve()

    def _lost(self, link: Link, failure: Exception | None) -> None:
        if link is not self._link:
            return
        self._link, self.failure = None, failure
        if self._is_closing():
            self.abort()
        else:
            self._session.link_broke()
            self.on_break()
