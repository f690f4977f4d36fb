"""The way in for `workers top` and `workers stacks`: a Unix socket on which the cluster's owner may only look."""

import asyncio
import contextlib
import socket
from typing import Any

from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import LinkedPeer, Peer, Serve
from workers.errors import WorkersError
from workers.net import unix
from workers.net.link import Link
from workers.protocol import requests

_ALLOWED = (requests.ShowOverview, requests.ShowStacks)
_RETRY_SECONDS = 1.0


class MonitorSocket:
    def __init__(self, io: IoLoop, serve: Serve) -> None:
        self._io, self._serve = io, serve
        self._listener: socket.socket | None = None
        self._visitors: set[socket.socket] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def open(self) -> None:
        """Start listening. The cluster works without this socket, so a failure is no error."""
        if self._listener is None:
            with contextlib.suppress(OSError):
                self._listener = unix.listen_for_monitors()
                self._start(self._admit(self._listener))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def open_descriptors(self) -> list[int]:
        return [sock.fileno() for sock in (self._listener, *self._visitors) if sock and sock.fileno() >= 0]

    def _start(self, work: Any) -> None:
        self._tasks.add(task := self._io.spawn(work))
        task.add_done_callback(self._tasks.discard)

    async def _admit(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    sock = unix.admit_monitor((await self._io.loop.sock_accept(listener))[0])
                except OSError:  # as when no descriptor is free
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                if sock is not None:
                    self._start(self._host(sock))
                await asyncio.sleep(0)  # a flood of strangers must not keep the loop from its work

    async def _host(self, sock: socket.socket) -> None:
        self._visitors.add(sock)
        try:
            await LinkedPeer(await Link.over(sock), self._show).listen()
        finally:
            self._visitors.discard(sock)

    def _show(self, peer: Peer, request: requests.Request) -> asyncio.Future[Any]:
        if isinstance(request, _ALLOWED):
            return self._serve(peer, request)
        refusal: asyncio.Future[Any] = self._io.loop.create_future()
        refusal.set_exception(WorkersError("This connection is only for watching the cluster."))
        return refusal
