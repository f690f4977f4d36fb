"""A local runner's own socket to the coordinator, on which its main thread puts and takes a channel's items.

The service lane has two threads and the supervisor between them, which is most of what an item costs. This line carries
the same requests and answers. It is only ever a quicker way: whenever it cannot be used, the service lane is.
"""

import contextlib
import select
import socket

from workers.client.base import Client, Reply
from workers.client.session import ServiceLane
from workers.errors import WorkerLost
from workers.net import unix
from workers.protocol import messages, requests
from workers.protocol.codec import Decoder, Encoder, Message
from workers.protocol.frames import SERVICE
from workers.protocol.parcel import ReadBuffer
from workers.signal_handlers import undisturbed
from workers.threads import in_background

_WORTH_A_LINE = 8
"""How many requests it takes to open a line. A runner that makes fewer is spared the socket and two round trips."""
_FIRST_POLL_MS = 2
"""How long the first wait for an answer lasts.

Signal handlers wait through this too, since setting them aside a second time costs more than a quick answer.
"""
_LONGEST_POLL_MS = 2000
"""How long each later wait lasts. Another thread settles the reply if the cluster ends."""


class ChannelRoute:
    """Chooses the way for each request of the main thread, so that none overtakes what the runner has said before."""

    def __init__(self, client: Client, lane: ServiceLane) -> None:
        self._client, self._lane = client, lane
        self._line: _Line | None = None
        self._until_dialling = _WORTH_A_LINE
        self._was_answered = False
        """Whether the last request on the lane was answered. All that the lane was told before has then arrived."""

    def exchange(self, reply: Reply, request: requests.Request) -> None:
        line, lane = self._line, self._lane
        if line is not None and line.is_free and line.has_ended():  # a successor may offer another
            line.close()
            line, self._line, self._until_dialling = None, None, _WORTH_A_LINE
        if line is not None and line.is_free and self._was_answered and not lane.has_told:
            line.exchange(reply, request)
            return
        self._until_dialling -= 1
        if not self._until_dialling:
            self._dial()
        self._was_answered = lane.has_told = False
        lane.send(reply, request)
        reply.wait()
        self._was_answered = True

    def _dial(self) -> None:
        if (offer := self._client.ask(requests.OfferChannelLine())) is None or (sock := unix.dial(*offer)) is None:
            return
        if self._client.ask(requests.AcceptChannelLine()):
            self._line = _Line(sock, self._lane)
        else:
            sock.close()


class _Line:
    """Carries one request at a time. Signal handlers wait while it writes or reads, so that none can tear a frame."""

    def __init__(self, sock: socket.socket, lane: ServiceLane) -> None:
        self._socket, self._lane = sock, lane
        self._encoder, self._decoder = Encoder(lane.ledger), Decoder(lane.ledger)
        self._buffer = ReadBuffer(256 << 10)
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
        self._reply: Reply | None = None
        """The reply to the request that is under way."""

    @property
    def is_free(self) -> bool:
        return self._reply is None

    def has_ended(self) -> bool:
        """Whether the coordinator has closed the line. While the line is free, nothing else makes it readable."""
        return bool(self._readable.poll(0))

    def exchange(self, reply: Reply, request: requests.Request) -> None:
        try:
            undisturbed(self._begin, reply, request)
            if self._reply is reply:
                self._finish(reply)
        except BaseException:
            if self._reply is reply:
                in_background(self._withdraw, reply)
            raise

    def close(self) -> None:
        self._socket.close()

    def _begin(self, reply: Reply, request: requests.Request) -> None:
        message = self._lane.asking(reply, request)
        self._reply = reply
        self._write(message)
        if self._readable.poll(_FIRST_POLL_MS):
            self._read(reply)
        if reply.done():
            self._reply = None

    def _finish(self, reply: Reply) -> None:
        while not reply.done():
            if self._readable.poll(_LONGEST_POLL_MS):
                undisturbed(self._read, reply)
        self._reply = None

    def _withdraw(self, reply: Reply) -> None:
        """Abandon the main thread's request after an interrupt. An item may be on its way even so, and must be seen."""
        self._write((messages.ABANDON, reply.token))
        self._finish(reply)

    def _write(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # the next read finds the end
            for piece in self._encoder.encode(SERVICE, (message,)):
                self._socket.sendall(piece, socket.MSG_NOSIGNAL)

    def _read(self, reply: Reply) -> None:
        try:
            data = self._buffer.read(self._socket.recv_into)
        except OSError:
            data = memoryview(b"")
        if data:
            self._lane.handle(self._decoder.feed(data))
        else:
            self._lane.settle(reply.token, None, WorkerLost("The cluster's coordinator went away before it answered."))
