"""Large values on their way from host to host: the link, the holder's end, and the reader's end."""

import contextlib
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from workers.client.base import Client, Reply
from workers.client.state import values_of
from workers.net import tls, unix
from workers.net.blocking import BlockingStream
from workers.net.link import tune
from workers.net.listening import listen_on, reachable_hosts
from workers.protocol import handshake, requests
from workers.protocol.frames import ProtocolError
from workers.protocol.handshake import DriverSide, Refused, cookie_name
from workers.protocol.parcel import Parcel, Payload, ReadBuffer, Ref
from workers.protocol.transfers import (
    LARGE,
    RECORD,
    STALL_SECONDS,
    START,
    Address,
    Content,
    TransferEnding,
    TransferSource,
    outline,
)
from workers.threads import OWN_THREADS, Once, in_background

# Both ends of a transfer's link, on blocking sockets. `workers.protocol.transfers` says what they send.

FAILURES = (OSError, ProtocolError, Refused)
_RECORD_BYTES = 4 << 20
"""The most bytes in one record. A sender needs the GIL once for each, and user code may be keeping that busy."""
_PASSED_ON_AT = 256 << 10
_SLOWEST_READER = 120.0
_STILL_HERE = STALL_SECONDS / 10
_MOST_EMPTY_RECORDS = 15
"""How many empty records in a row a reader accepts.

That outlasts a stall, so the holder has first had time to replace a silent source.
"""


def greet(sock: socket.socket, ticket: str) -> BlockingStream:
    """The reader's side of the handshake."""
    sock.settimeout(STALL_SECONDS)
    (link := BlockingStream(sock)).greet(ticket, secure=True)
    sock.settimeout(STALL_SECONDS)
    return link


def admit(
    sock: socket.socket, server: tls.Server, tickets: Callable[[bytes], str | None]
) -> tuple[ssl.SSLSocket, bytes]:
    """The holder's side of the handshake. Returns the link, and the name of the ticket that the reader has proved."""
    side, deadline = DriverSide(), time.monotonic() + STALL_SECONDS
    side.read_preamble(_read(sock, handshake.PREAMBLE.size, deadline))
    sock.sendall(side.preamble())
    link = server.context.wrap_socket(sock, server_side=True)
    try:
        hello = _read(link, handshake.message_length(_read(link, handshake.LENGTH.size, deadline)), deadline)
        name, _, verdict = side.read_hello(hello, server.certificate, tickets)
        link.sendall(verdict)
    except BaseException as error:
        with link:
            if isinstance(error, Refused):
                link.sendall(error.reply)
        raise
    return link, name


def send(link: socket.socket, content: Content) -> None:
    (position,) = START.unpack(_read(link, START.size, time.monotonic() + _SLOWEST_READER))
    link.settimeout(_SLOWEST_READER)
    while position < content.size and not content.is_abandoned:
        content.wait_beyond(position, _STILL_HERE)
        end = max(position, min(content.filled, position + _RECORD_BYTES))
        link.sendall(RECORD.pack(end - position))
        for piece in content.read(position, end):
            link.sendall(piece)
        position = end


def receive(link: BlockingStream, content: Content) -> None:
    """Receive the rest of the value.

    Gives up if the holder itself waits too long, as it may be cut off from the coordinator.
    """
    link.sendall(START.pack(content.filled))
    buffer, empty_records = ReadBuffer(_PASSED_ON_AT).unused(), 0
    while not content.is_whole and empty_records < _MOST_EMPTY_RECORDS:
        (left,) = RECORD.unpack(link.fill(buffer[: RECORD.size]))
        empty_records = 0 if left else empty_records + 1
        if left > content.size - content.filled:
            raise ProtocolError("it sends more than the value has")
        while left:
            content.append(piece := link.fill(buffer[:left]))
            left -= len(piece)


def _read(sock: socket.socket, size: int, deadline: float) -> bytes:
    """Read `size` bytes by the deadline, so that a stranger cannot hold its place by sending byte after byte."""
    data = b""
    while len(data) < size:
        sock.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError("the other side closed the connection")
        data += more
    return data


# The holder's end: it listens once another host first wants something, and serves whoever brings a ticket.

_MAX_STRANGERS = 64
"""The most connections that may have yet to prove a ticket. Further ones wait."""


class TransferServer:
    """The listener that serves this process's values to others. Only helper threads use it, so it may have locks."""

    def __init__(self) -> None:
        self._offered: dict[bytes, tuple[str, Content]] = {}
        self._addresses: dict[bool, list[Address]] = {}
        self._opening, self._strangers = threading.Lock(), threading.Semaphore(_MAX_STRANGERS)

    def answer(self, client: Client, request: requests.Request) -> Any:
        match request:
            case requests.OfferShared(key, terms):
                content = (copy := values_of(client).host_copy(key)) and copy.content
                return (content and self._offer(content, *terms),)
            case requests.OfferKept(key, terms):
                payload = client.answer(requests.Give(key))
                is_large = isinstance(payload, Parcel) and len(payload) >= LARGE
                if is_large and (addresses := self._offer(Content(payload.parts), *terms)):
                    return addresses, *outline(payload)
                return None, (), payload
            case requests.EndOffer(ticket):
                self._offered.pop(cookie_name(ticket), None)
        return None

    def _offer(self, content: Content, ticket: str, credentials: Any, same_host: bool) -> list[Address] | None:
        try:
            with self._opening:
                if same_host not in self._addresses:
                    self._addresses[same_host] = self._listen(credentials, same_host)
        except (OSError, RuntimeError, ImportError):  # no socket, thread or ctypes: the coordinator can still carry it
            return None
        self._offered[cookie_name(ticket)] = ticket, content
        return self._addresses[same_host]

    def _listen(self, credentials: tls.Credentials, same_host: bool) -> list[Address]:
        hosts = [] if same_host else reachable_hosts() or [socket.gethostname()]
        server, listener = tls.make_server(credentials), unix.listen() if same_host else listen_on("")
        listener.setblocking(True)
        threading.Thread(target=self._accept, args=(listener, server), name=f"{OWN_THREADS}port", daemon=True).start()
        name = listener.getsockname()
        return [name] if same_host else [(host, name[1]) for host in hosts]

    def _accept(self, listener: socket.socket, server: tls.Server) -> None:
        while self._strangers.acquire():
            try:
                in_background(self._serve, listener.accept()[0], server)
            except OSError:  # as when there is no descriptor to spare
                self._strangers.release()
                time.sleep(0.1)

    def _serve(self, sock: socket.socket, server: tls.Server) -> None:
        with sock, contextlib.suppress(*FAILURES):  # the reader reports it
            try:
                tune(sock)
                link, name = admit(sock, server, lambda name: self._offered.get(name, (None,))[0])
            finally:
                self._strangers.release()
            with link:
                if (offer := self._offered.get(name)) is not None:
                    send(link, offer[1])


transfer_server = TransferServer()


# The reader's end: taking a value from another runner, or piece by piece from the coordinator.

_CONNECT_SECONDS = 2.5
"""The timeout for connecting, enough for one lost packet. A firewall that drops them all costs this much, once."""
_PIECE_BYTES, _PIECES_AHEAD = 2 << 20, 4


def take_shared(client: Client, ref: Ref, content: Content) -> None:
    """Fetch a shared value from one source after another, each going on where the last stopped."""
    while not content.is_whole:
        if (source := client.ask(requests.NextSource(ref), lambda late: decline(client, late))) is None:
            from_coordinator(client, ref, content)
        else:
            _from_runner(client, TransferSource(*source), content)


def take_kept(client: Client, ref: Ref, source: Any, sizes: tuple[int, ...], refs: Parcel) -> Payload:
    _from_runner(client, TransferSource(*source), content := Content.empty(sizes))
    if content.is_whole:
        return Parcel(content.parts, refs.refs)
    del content
    payload: Payload = client.ask(requests.Fetch(ref))
    return payload


def decline(client: Client, source: Any) -> None:
    if source is not None:
        client.tell(requests.TransferEnded(TransferSource(*source).ticket, int(TransferEnding.UNWANTED)))


def from_coordinator(client: Client, ref: Ref, content: Content) -> None:
    """Fetch a value from the coordinator in pieces, so that the next host can have the first before the last come."""
    asked: deque[Reply] = deque()
    starts = iter(range(content.filled, content.size, _PIECE_BYTES))
    while not content.is_whole:
        while len(asked) < _PIECES_AHEAD and (start := next(starts, None)) is not None:
            asked.append(Reply())
            client.send(asked[-1], requests.FetchPiece(ref, start, start + _PIECE_BYTES))
        for part in asked.popleft().result().parts:
            content.append(part)


def _from_runner(client: Client, source: TransferSource, content: Content) -> None:
    ending, first = TransferEnding.UNWANTED, Once()
    try:
        failed: list[Address] = []
        for address in source.addresses:
            in_background(_dial, source, address, first, failed)
        if (link := first.outcome()[0]) is None:
            ending = TransferEnding.UNREACHED
        else:
            receive(link, content)
            ending = TransferEnding.WHOLE if content.is_whole else TransferEnding.UNWANTED
    except FAILURES:
        ending = TransferEnding.BROKEN
    finally:
        if not first.settle() and (link := first.outcome()[0]) is not None:
            link.close()
        client.tell(requests.TransferEnded(source.ticket, int(ending)))


def _dial(source: TransferSource, address: Address, first: Once, failed: list[Address]) -> None:
    """Try one address while other threads try the rest. `first` gets the first proved link, or None if all fail."""
    try:
        with contextlib.suppress(*FAILURES), contextlib.ExitStack() as unless_chosen:
            sock = unless_chosen.enter_context(_connect(address))
            if not first.done() and first.settle(greet(sock, source.ticket)):
                unless_chosen.pop_all()
    finally:
        failed.append(address)
        if len(failed) == len(source.addresses):
            first.settle()


def _connect(address: Address) -> socket.socket:
    if not isinstance(address, bytes):
        return socket.create_connection(address, _CONNECT_SECONDS)
    with socket.socket(getattr(socket, "AF_UNIX")) as sock:  # noqa: B009 - Windows lacks it, and offers none
        sock.settimeout(_CONNECT_SECONDS)
        sock.connect(address)
        return sock.dup()
