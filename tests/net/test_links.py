"""The two ends of a link, over a socket pair."""

import asyncio
import socket

import pytest

from workers.client.base import Reply
from workers.errors import WorkersError
from workers.net.link import Link
from workers.protocol import messages, requests
from workers.protocol.codec import Decoder, Encoder
from workers.protocol.frames import CALLS, CONTROL, SERVICE, frame
from workers.protocol.parcel import Parcel
from workers.worker import board
from workers.worker.service import RunnerClient


def test_an_urgent_message_overtakes_a_large_payload():
    async def lanes():
        near, far = [await Link.over(end) for end in socket.socketpair()]
        encoder, decoder, arrived = Encoder(None), Decoder(None), asyncio.Queue()
        near.send(encoder.encode(CALLS, [(Parcel([memoryview(bytes(64 << 20))]),)]))
        near.send(encoder.encode(CONTROL, [(messages.LEAVE,)]), urgent=True)
        far.receive_with(lambda data: [arrived.put_nowait(lane) for lane, _ in decoder.feed(data)])
        try:
            return [await arrived.get(), await arrived.get()]
        finally:
            near.abort(), far.abort()

    assert asyncio.run(lanes()) == [CONTROL, CALLS]


@pytest.fixture
def asked():
    """A runner's open request, and the coordinator's end."""
    near, far = socket.socketpair()
    with near, far:
        RunnerClient(near, board.cells_of(bytearray(board.SIZE))).send(reply := Reply(), requests.Members(None))
        assert far.recv(100)
        yield reply, far
        far.shutdown(socket.SHUT_RDWR)


def test_a_message_that_raises_does_not_end_the_session(asked):
    reply, far = asked
    far.sendall(
        *Encoder(None).encode(SERVICE, [(messages.ANSWER, 99, True, 0), (messages.ANSWER, reply.token, True, 7)])
    )
    assert reply.wait(20) and reply.result() == 7


def test_an_unreadable_frame_leaves_nobody_waiting(asked):
    reply, far = asked
    far.sendall(frame(SERVICE, b"\xc1"))
    assert reply.wait(20) and isinstance(reply.outcome()[1], WorkersError)


def test_what_a_link_has_read_is_not_overwritten_while_it_is_referred_to():
    async def kept():
        pairs = [socket.socketpair(), socket.socketpair()]
        outer, inner = [await Link.over(near) for near, _ in pairs]
        views, both = [], asyncio.Event()
        inner.receive_with(views.append)
        outer.receive_with(lambda data: (pairs[1][1].send(b"inner"), inner.read_now(), views.append(data), both.set()))
        pairs[0][1].send(b"outer")
        await both.wait()
        for link, (_, far) in zip((outer, inner), pairs, strict=True):
            link.abort(), far.close()
        return list(map(bytes, views))

    assert asyncio.run(kept()) == [b"inner", b"outer"]
