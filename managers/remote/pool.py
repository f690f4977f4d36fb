"""This process's logins: one for each route, shared by all who use it, on one background event loop."""

import asyncio
import os
import threading
import warnings
from collections import defaultdict
from dataclasses import dataclass, field

from managers.launch import ManagerError
from managers.remote import failures, over_openssh
from managers.remote.destination import Route
from managers.remote.login import Connect, Login
from managers.remote.settings import Settings

# sshd starts to drop connections when 10 have yet to authenticate (MaxStartups).
_AT_ONCE_PER_SERVER = 8
_AT_ONCE = 32


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    login: Login | None = None
    users: int = 0


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._entries: defaultdict[Route, _Entry] = defaultdict(_Entry)
        self._turns = threading.Semaphore(_AT_ONCE)
        self._server_turns: defaultdict[str, threading.Semaphore] = defaultdict(
            lambda: threading.Semaphore(_AT_ONCE_PER_SERVER)
        )

    def acquire(self, route: Route, script: bytes) -> Login:
        """Raises LoginFailed."""
        with self._lock:
            entry = self._entries[route]
        with entry.lock:
            if entry.login is None or entry.login.lost is not None:
                entry.login, entry.users = self._log_in(route, script), 0
            entry.users += 1
            return entry.login

    def release(self, login: Login) -> None:
        entry = self._entries[login.route]
        if login.lost is not None:
            return
        with entry.lock:
            if entry.login is not login:
                return
            entry.users -= 1
            if entry.users:
                return
            entry.login = None
        login.close()

    def disown(self) -> None:
        """In a forked child: let go of the parent's logins, which would otherwise outlive it."""
        for login in (entry.login for entry in self._entries.values()):
            if login is not None and login.transport is not None and login.lost is None:
                login.lost = "This SSH login belongs to the parent process."
                # Replaced rather than closed, as the objects that own these numbers may still close them.
                with open(os.devnull) as null:
                    for descriptor in login.transport.descriptors:
                        os.dup2(null.fileno(), descriptor, inheritable=False)

    def _log_in(self, route: Route, script: bytes) -> Login:
        with self._turns:
            settings = Settings.read(route)
        with self._lock:
            server_turn = self._server_turns[settings.first_server]
        with server_turn, self._turns:
            if route.ssh_command is None and not settings.need_openssh:
                # Importing asyncssh warns of old algorithms that it supports, whether or not they are used.
                warnings.filterwarnings("ignore", category=UserWarning, module=r"asyncssh\.crypto")
                # cryptography has circular imports. Start where the driver's TLS does, or two threads can deadlock.
                import cryptography.hazmat.backends.openssl  # noqa: F401

                from managers.remote import over_asyncssh

                try:
                    return self._attempt(over_asyncssh.connect, route, settings, script)
                except failures.LoginFailed as failure:
                    # OpenSSH may have a way in that asyncssh lacks: Kerberos, a hardware key, a system-wide setting.
                    if not settings.values or failure.cause in (failures.TOO_SLOW, failures.NO_INTERPRETER):
                        raise
            return self._attempt(over_openssh.connect, route, settings, script)

    def _attempt(self, connect: Connect, route: Route, settings: Settings, script: bytes) -> Login:
        async def log_in() -> Login:
            login = Login(route, silence)
            try:
                await login.open(connect, settings, script)
            except asyncio.CancelledError:
                login.ended("interrupted")
                raise
            return login

        silence = _silence()
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="workers-ssh", daemon=True).start()
        attempt = asyncio.run_coroutine_threadsafe(log_in(), self._loop)
        try:
            return attempt.result()
        finally:
            attempt.cancel()


def _silence() -> float:
    """How long a login may be cut off before both ends give it up."""
    given = os.environ.get("WORKERS_SSH_SILENCE", "45")
    if not given.isdecimal() or int(given) < 1:
        raise ManagerError(f"WORKERS_SSH_SILENCE must be a whole number of seconds, at least 1, not {given!r}")
    return int(given)


_pools = [Pool()]


def current_pool() -> Pool:
    return _pools[-1]


def _after_fork() -> None:
    # The old pool is kept: collecting it would unregister its descriptors from the epoll shared with the parent.
    current_pool().disown()
    _pools.append(Pool())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
