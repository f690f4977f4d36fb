"""The driver's end of one login. Its state belongs to the loop; other threads use `call`, `attempt` and `close`."""

import asyncio
import itertools
import socket
import threading
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any

from managers.launch import ManagerError
from managers.remote import bootstrap, failures
from managers.remote.destination import Route
from managers.remote.relay.mux import BEATS, Garbled, Mux, Stream
from managers.remote.settings import Settings
from managers.remote.transport import Receiver, Transport
from managers.shell_base import LoginLost

Message = dict[str, Any]
Connect = Callable[[Route, Settings, Receiver], Coroutine[None, None, Transport]]

_CHATTER_LIMIT = 4096
_STARTUP_TIME = 30
"""For authentication, startup files and the relay, on top of the time allowed for connecting."""


class Refused(ManagerError):
    """The relay could not do what it was asked."""


class Login:
    def __init__(self, route: Route, silence: float) -> None:
        self.route = route
        self.environment: Mapping[str, str] = {}
        self.transport: Transport | None = None
        self.lost: str | None = None
        """Why it ended, once it has."""
        self.handlers: dict[int, Callable[[Message], None]] = {}
        """Who hears of the events of each process, listener or dial. They are called on the loop."""
        self.new_key = itertools.count(1).__next__
        self._loop = asyncio.get_running_loop()
        self._silence = silence
        self._mux = Mux(self._write, self._dispatch)
        self._replies: dict[int, Future[Any]] = {}
        self._settled = asyncio.Event()
        self._over = threading.Event()
        self._relaying = self._closing = False
        self._greeting = self._complaints = b""
        self._attaching: set[asyncio.Task[Any]] = set()

    async def open(self, connect: Connect, settings: Settings, script: bytes) -> None:
        """Log in and start the relay. Raises LoginFailed."""
        try:
            async with asyncio.timeout(settings.connect_timeout + _STARTUP_TIME):
                self.transport = await connect(self.route, settings, self)
                self._write(script)
                await self._settled.wait()
        except TimeoutError:
            self.ended("timed out")
            raise failures.LoginFailed(self.route, failures.TOO_SLOW, self._printed()) from None
        if self.lost is not None:
            assert self.transport is not None
            self.transport.abort()
            raise failures.diagnose(self.route, self._printed())
        self._beat(0)

    def call(self, method: str, **arguments: object) -> Any:
        """Run a method of the relay. Raises LoginLost or Refused."""
        return self._submit(method, arguments).result()

    def attempt(self, method: str, patience: float, **arguments: object) -> bool:
        """Like `call`, for cleaning up: that must not wait for a dead link to be given up. Says whether it was done."""
        try:
            self._submit(method, arguments).result(patience)
        except (ManagerError, TimeoutError):
            return False
        return True

    def check(self) -> None:
        if self.lost is not None:
            raise LoginLost(self.lost)

    def attach(self, connection: Message) -> socket.socket:
        """The driver's end of a connection that the relay has announced."""
        stream = Stream(self._mux, connection["stream"])
        try:
            ours, theirs = socket.socketpair()
        except OSError:
            stream.connection_lost(None)
            raise
        task = self._loop.create_task(self._loop.create_connection(lambda: stream, sock=ours))
        self._attaching.add(task)
        task.add_done_callback(self._attaching.discard)
        return theirs

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._hang_up)
        self._over.wait(5)

    def received(self, data: bytes) -> None:
        if not self._relaying:
            chatter, marker, data = (self._greeting + data).partition(bootstrap.MARKER)
            self._greeting = chatter[-_CHATTER_LIMIT:]
            if not marker:
                return
            self._relaying = True
            self._write(bootstrap.program(self._silence))
        try:
            if self.lost is None:
                self._mux.feed(data)
        except Garbled as junk:
            self.ended(f"another program wrote to its output, maybe one that a startup file left running: {junk}")

    def complained(self, data: bytes) -> None:
        self._complaints = (self._complaints + data)[-_CHATTER_LIMIT:]

    def congested(self, congested: bool) -> None:
        self._mux.set_congested(congested)

    def ended(self, how: str) -> None:
        if self.lost is not None:
            return
        self.lost = f"The SSH login to {self.route.destination} was " + (
            "closed." if self._closing else f"lost: {how}."
        )
        if printed := self._printed():
            self.lost += f" It printed:\n{printed}"
        self._mux.close()
        if self.transport is not None:
            self.transport.abort()
        while self._replies:
            self._replies.popitem()[1].set_exception(LoginLost(self.lost))
        self._settled.set()
        self._over.set()

    def _printed(self) -> str:
        return (self._greeting + self._complaints).decode(errors="replace").strip()

    def _write(self, data: bytes) -> None:
        if self.transport is not None and self.lost is None and not self._closing:
            self.transport.write(data)

    def _submit(self, method: str, arguments: Message) -> Future[Any]:
        self.check()
        reply: Future[Any] = Future()
        self._loop.call_soon_threadsafe(self._ask, reply, method, arguments)
        return reply

    def _ask(self, reply: Future[Any], method: str, arguments: Message) -> None:
        key = self.new_key()
        try:
            self.check()
            self._mux.send({"key": key, "method": method, "arguments": arguments})
        except Exception as error:
            reply.set_exception(error)
        else:
            self._replies[key] = reply

    def _dispatch(self, message: Message) -> None:
        if message["event"] == "ready":
            self.environment = message["environment"]
            self._greeting = self._complaints = b""
            self._settled.set()
        elif message["event"] == "reply":
            reply = self._replies.pop(message["key"])
            if "error" in message:
                reply.set_exception(Refused(f"On {self.route.destination}: {message['error']}"))
            else:
                reply.set_result(message["result"])
        else:
            try:
                self.handlers.get(message["key"], self._turn_away)(message)
            except Exception as error:  # An error in one connection must not end the shared login.
                self._loop.call_exception_handler({"message": f"SSH relay: {message['event']}", "exception": error})

    def _turn_away(self, message: Message) -> None:
        if message["event"] == "connection":
            Stream(self._mux, message["stream"]).connection_lost(None)

    def _beat(self, missed: int) -> None:
        # Count missed heartbeats, not seconds, so that a stall of the driver does not look like a silent host.
        missed = 0 if self._mux.beat() else missed + 1
        if missed >= BEATS:
            self.ended(f"nothing came from it for {self._silence:g} s")
        if self.lost is None:
            self._loop.call_later(self._silence / BEATS, self._beat, missed)

    def _hang_up(self) -> None:
        if self.transport is not None and self.lost is None:
            self._closing = True
            self.transport.write_eof()
            self._loop.call_later(2, self.ended, "closed")
