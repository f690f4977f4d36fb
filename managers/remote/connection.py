"""One SSH session, from logging in until it runs a relay or a bridge. Its state belongs to the logins' event loop."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

from managers.remote import bootstrap, transport
from managers.remote.destination import Route, SshSettings
from managers.remote.transport import Receiver, Transport

Connect = Callable[[Route, SshSettings, Receiver], Coroutine[None, None, Transport]]

_CHATTER_LIMIT = 4096
_STARTUP_TIME = 30
"""The seconds for authentication, startup files and the relay, on top of the time allowed for connecting."""


def stray_output(junk: object) -> str:
    return f"another program wrote to its output, maybe one that a startup file left running: {junk}"


class Connection:
    def __init__(self, route: Route, settings: SshSettings, program: bytes) -> None:
        self.route, self.settings = route, settings
        self.master = settings.master()
        """The user's master connection through which this one goes, if any."""
        self.greeting: dict[str, Any] = {}
        """What the far program said first."""
        self.ending: str | None = None
        self.over = asyncio.Event()
        self._program = program
        self._transport: Transport | None = None
        self._settled = asyncio.Event()
        self._on_data: Callable[[bytes], None] = self._await_marker
        self._on_end: Callable[[], None] = lambda: None
        self._chatter = self._complaints = self._unread = b""

    async def open(self, connect: Connect, script: bytes) -> None:
        """Log in and start the program. Raises LoginFailed."""
        try:
            async with asyncio.timeout(self.settings.connect_timeout + _STARTUP_TIME):
                self._transport = await connect(self.route, self.settings, self)
                self.write(script)
                await self._settled.wait()
        except TimeoutError:
            raise transport.LoginFailed(self.route, transport.TOO_SLOW, self.printed()) from None
        finally:
            if not self.greeting:
                self.abort()
        if not self.greeting:
            raise transport.diagnose(self.route, self.printed())

    def hand_to(self, on_data: Callable[[bytes], None], on_end: Callable[[], None]) -> None:
        """Pass on all that follows the greeting, including what has come already."""
        self._on_data, self._on_end = on_data, on_end
        if self._unread:
            on_data(self._unread)
        if self.ending is not None:
            self._on_end()

    def write(self, data: bytes) -> None:
        if self._transport is not None and self.ending is None:
            self._transport.write(data)

    def abort(self) -> None:
        """Close the connection. No callback is called any more, not even for its end."""
        self._on_end = lambda: None
        self.ended("closed")

    def printed(self) -> str:
        return (self._chatter + self._complaints).decode(errors="replace").strip()

    @property
    def descriptors(self) -> tuple[int, ...]:
        """The file descriptors that keep the session open while any process holds them."""
        return self._transport.descriptors if self._transport is not None and self.ending is None else ()

    def received(self, data: bytes) -> None:
        if self.ending is None:
            self._on_data(data)

    def complained(self, data: bytes) -> None:
        self._complaints = (self._complaints + data)[-_CHATTER_LIMIT:]

    def ended(self, how: str) -> None:
        is_news, self.ending = self.ending is None, self.ending or how
        transport, self._transport = self._transport, None
        if transport is not None:
            transport.abort()
        self._settled.set()
        self.over.set()
        if is_news:
            self._on_end()

    def _await_marker(self, data: bytes) -> None:
        chatter, marker, rest = (self._chatter + data).partition(bootstrap.MARKER)
        self._chatter = chatter[-_CHATTER_LIMIT:]
        if marker:
            self.write(self._program)
            self._on_data = self._await_greeting
            self._on_data(rest)

    def _await_greeting(self, data: bytes) -> None:
        line, complete, rest = (self._unread + data).partition(b"\n")
        self._unread = rest if complete else line
        if not complete:
            return
        try:
            self.greeting = dict(json.loads(line))
        except (ValueError, TypeError):
            self.complained(stray_output(line[:200]).encode())
            self.abort()
        else:
            self._chatter = self._complaints = b""
            self._on_data = self._keep
            self._settled.set()

    def _keep(self, data: bytes) -> None:
        self._unread += data
