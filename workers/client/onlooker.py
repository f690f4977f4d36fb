"""A client that only looks at a cluster, from another process."""

from collections.abc import Callable

from workers.client.base import Client, Reply
from workers.client.session import Session
from workers.errors import WorkersError
from workers.net.blocking import Stream
from workers.protocol import requests
from workers.protocol.calls import Call


class Onlooker(Client):
    my_id = 0

    def __init__(self, name: str, stream: Stream, close_way: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.name, self._stream, self._close_way, self._session = name, stream, close_way, Session(stream, self)

    def submit(self, call: Call) -> None:
        raise WorkersError("This connection is only for watching the cluster.")

    def send(self, reply: Reply | None, request: requests.Request) -> None:
        self._session.send(reply, request)

    def abandon(self, reply: Reply) -> None:
        self._session.abandon(reply)

    def close(self) -> None:
        self._stream.close()
        self._close_way()
