"""A coordinator in a process of its own, joined to its driver by a socket. It ends when that does."""

import asyncio
import os
import pickle
import socket
import sys
from typing import Any

from workers.coordinator.coordinator import Coordinator, Settings
from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import LinkedPeer
from workers.net.link import Link
from workers.once import Once
from workers.protocol import requests


class _Driver(LinkedPeer):
    def open_manager(self, manager: Any) -> Any:
        """The one thing of the user's that is loaded here, since it is here that it launches."""
        return pickle.loads(manager)


async def _serve(io: IoLoop, sock: socket.socket, settings: Settings) -> None:
    driver: _Driver = _Driver(await Link.over(sock), lambda *request: serve(*request))
    serve = Coordinator(io, driver, settings).serve
    await driver.listen()
    await asyncio.shield(serve(driver, requests.Shutdown()))


def main() -> None:
    descriptor, settings = pickle.load(sys.stdin.buffer)
    os.set_inheritable(descriptor, False)
    io, ended = IoLoop(), Once()
    io.soon(lambda: io.spawn(_serve(io, socket.socket(fileno=descriptor), settings)).add_done_callback(ended.settle))
    ended.outcome()[0].result()
