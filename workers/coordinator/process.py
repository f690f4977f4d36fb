"""A coordinator in a process of its own, joined to its driver by a socket. It ends when that does."""

import asyncio
import os
import pickle
import socket
import sys
from typing import Any

from workers.coordinator.coordinator import Coordinator, Settings
from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import SessionPeer
from workers.net.link import Link
from workers.once import Once
from workers.protocol import requests
from workers.protocol.codec import Decoder, Encoder
from workers.protocol.frames import SERVICE


class _Driver(SessionPeer):
    def open_manager(self, manager: Any) -> Any:
        """The one thing of the user's that is loaded here, since it is here that it launches."""
        return pickle.loads(manager)


async def _serve(io: IoLoop, sock: socket.socket, settings: Settings) -> None:
    link = await Link.over(sock)
    driver: _Driver = _Driver(
        None, lambda message: link.send(encoder.encode(SERVICE, [message])), lambda *request: serve(*request)
    )
    encoder, decoder = Encoder(driver.references), Decoder(driver.references)
    serve = Coordinator(io, driver, settings).serve

    def receive(data: memoryview) -> None:
        for _, batch in decoder.feed(data):
            for message in batch:
                driver.hear(message)

    link.receive_with(receive)
    await link.closed
    driver.close()
    await asyncio.shield(serve(driver, requests.Shutdown()))


def main() -> None:
    descriptor, settings = pickle.load(sys.stdin.buffer)
    os.set_inheritable(descriptor, False)
    io, ended = IoLoop(), Once()
    io.soon(lambda: io.spawn(_serve(io, socket.socket(fileno=descriptor), settings)).add_done_callback(ended.settle))
    ended.outcome()[0].result()
