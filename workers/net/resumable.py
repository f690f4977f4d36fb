"""A session on an event loop. It is used like a Link, and goes on over a new one when its link breaks."""

import asyncio
import sys
from collections.abc import Callable

from workers.net.link import Link
from workers.net.silence import Silent, abort_when_silent
from workers.net.writer import FrameWriter, nothing
from workers.protocol.session import Session, SessionState

_JOINED_BELOW = 64 << 10
_OVER = (SessionState.CLOSING, SessionState.ENDED)
_HANG_UPS = ConnectionError if sys.platform == "win32" else (ConnectionResetError, BrokenPipeError)
"""Elsewhere than on Windows, a connection that is "aborted" was ended by this machine."""


def was_hung_up(failure: Exception | None) -> bool:
    """Whether a packet ended the link. Then the network worked, and the program at the other end may have died."""
    return failure is None or isinstance(failure, _HANG_UPS)


class ResumableLink(FrameWriter):
    """Whoever owns it finds the new links, and calls `abort` when it is time to give up."""

    def __init__(self, link: Link | None, *, heir: int = 0) -> None:
        """An heir gives its generation in place of a link."""
        super().__init__()
        self._session = Session(heir=heir)
        self._link = link
        self._receiver: Callable[[memoryview], None]
        self._silence_limit: float | None = None
        self.failure: Exception | None = None
        """What broke the last link, while there is no new one. None for a plain end of input."""
        self.on_break: Callable[[], None] = nothing
        self.on_heir: Callable[[int], None] = lambda generation: None
        """Called before the first bytes of an heir at the other end."""
        self.closed: asyncio.Future[Exception | None] = self._loop.create_future()
        """Done when the session is over, not when a link breaks."""

    @property
    def present(self) -> Link | None:
        return self._link

    @property
    def is_broken(self) -> bool:
        return self._session.state is SessionState.BROKEN

    def receive_with(self, receiver: Callable[[memoryview], None]) -> None:
        """Call it once. From then on `receiver` gets all that arrives."""
        self._receiver = receiver
        if self._link is not None:
            self._listen_to(self._link)

    def break_when_silent(self, limit: float) -> None:
        """Give up on this link, and on each later one, once no packet has come for `limit` seconds."""
        self._silence_limit = limit
        if self._link is not None:
            abort_when_silent(self._link, limit)

    def resume_on(self, link: Link) -> None:
        """Its other end must have proved that it owns this session. A link that still seems to work makes way."""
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
        """Up to a window of bytes may still come after `set_reading(False)`."""
        self._session.withhold(not reading)
        if self._session.owes_reply:
            self._reply()

    def close(self) -> None:
        """Tells the other end, after all that was written. It is closed once that end has hung up."""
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
                self.on_heir(session.generation)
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
