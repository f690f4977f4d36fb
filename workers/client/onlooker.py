"""A client that only looks at a cluster, from another process."""

import contextlib
import socket

from workers.client.base import Client, Reply
from workers.client.session import Session
from workers.errors import WorkersError
from workers.protocol import requests
from workers.protocol.calls import Call


class Onlooker(Client):
    my_id = 0

    def __init__(self, name: str, sock: socket.socket) -> None:
        super().__init__()
        self.name, self._socket, self._session = name, sock, Session(sock, self)

    def submit(self, call: Call) -> None:
        raise WorkersError("This connection is only for watching the cluster.")

    def send(self, reply: Reply | None, request: requests.Request) -> None:
        self._session.send(reply, request)

    def abandon(self, reply: Reply) -> None:
        self._session.abandon(reply)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
