"""Writing frames with flow control: large payloads go as fast as the peer reads, and urgent frames pass them."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from workers.protocol.frames import HEADER

_BYTES_PER_TURN = 2 << 20


def nothing() -> None:
    pass


class FrameWriter:
    _put: Callable[[bytes | memoryview], None]
    _is_closing: Callable[[], bool]

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._backlog: deque[Iterator[bytes | memoryview]] = deque()
        self.congested = False
        self.on_relief: Callable[[], None] = nothing

    def write(self, data: bytes | memoryview) -> None:
        if self._backlog:
            self.send((data,))
        elif not self._is_closing():
            self._put(data)

    def send(self, pieces: Iterable[bytes | memoryview], *, urgent: bool = False) -> None:
        """A tuple is written at once. Any other iterable is drawn on only as fast as the peer reads.

        An `urgent` tuple does not wait for those: it goes between two of their frames.
        """
        if self._is_closing():
            return
        if type(pieces) is tuple and (urgent or not self._backlog):
            for piece in pieces:
                self._put(piece)
            return
        self._backlog.append(iter(pieces))
        if len(self._backlog) == 1:
            self._work_off_backlog()

    def _relieve(self) -> None:
        self.congested = False
        self._loop.call_soon(self._work_off_backlog)
        self.on_relief()

    def _work_off_backlog(self) -> None:
        written = 0
        while self._backlog and not self.congested and not self._is_closing():
            if written > _BYTES_PER_TURN:  # let the other links have their turn
                self._loop.call_soon(self._work_off_backlog)
                return
            piece = next(self._backlog[0], None)
            if piece is None:
                self._backlog.popleft()
            else:
                self._put(piece)
                written += len(piece)
                if len(piece) == HEADER.size:  # its body follows at once, so that nothing urgent comes between
                    self._put(body := next(self._backlog[0]))
                    written += len(body)
