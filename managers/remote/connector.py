"""Makes connections: with asyncssh or OpenSSH, not too many at a time, and all on one background event loop."""

import asyncio
import importlib.util
import threading
import warnings
from collections import defaultdict
from collections.abc import Coroutine
from typing import TypeVar

from managers.remote import over_openssh, transport
from managers.remote.connection import Connection
from managers.remote.destination import Route, SshSettings

T = TypeVar("T")

# sshd starts to drop connections when 10 have yet to authenticate (MaxStartups).
_AT_ONCE_PER_SERVER = 8
_AT_ONCE = 32


class Connector:
    """Makes SSH connections. Its methods block, and are for any thread but the loop's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._turns = threading.Semaphore(_AT_ONCE)
        self._server_turns: defaultdict[str, threading.Semaphore] = defaultdict(
            lambda: threading.Semaphore(_AT_ONCE_PER_SERVER)
        )

    def connect(self, route: Route, script: bytes, program: bytes) -> Connection:
        """Log in, and start `program` there. Raises LoginFailed."""
        with self._turns:
            settings = SshSettings.read(route)
        with self._lock:
            server_turn = self._server_turns[settings.first_server]
        with server_turn, self._turns:
            # A named cluster's coordinator may run in a Python that has nothing installed.
            if route.ssh_command is None and not settings.need_openssh and importlib.util.find_spec("asyncssh"):
                # Importing asyncssh warns of old algorithms that it supports, whether or not they are used.
                warnings.filterwarnings("ignore", category=UserWarning, module=r"asyncssh\.crypto")
                # cryptography has circular imports. Start where the driver's TLS does, or two threads can deadlock.
                import cryptography.hazmat.backends.openssl  # noqa: F401

                from managers.remote import over_asyncssh

                try:
                    connection = Connection(route, settings, program)
                    self.run(connection.open(over_asyncssh.connect, script))
                    return connection
                except transport.LoginFailed as failure:
                    # OpenSSH may have a way in that asyncssh lacks: Kerberos, a hardware key, a system-wide setting.
                    if not settings.values or failure.cause in (transport.TOO_SLOW, transport.NO_INTERPRETER):
                        raise
            connection = Connection(route, settings, program)
            self.run(connection.open(over_openssh.connect, script))
            return connection

    def run(self, work: Coroutine[None, None, T]) -> T:
        running = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return running.result()
        finally:
            running.cancel()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="workers-ssh", daemon=True).start()
            return self._loop
