"""This process's logins: one for each route, shared by all who use it."""

import contextlib
import os
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from managers.launch import ManagerError
from managers.remote import bootstrap
from managers.remote.connector import Connector
from managers.remote.destination import Route
from managers.remote.login import Login


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    login: Login | None = None


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connector = Connector()
        self._entries: defaultdict[Route, _Entry] = defaultdict(_Entry)
        self._users: Counter[Login] = Counter()

    def acquire(self, route: Route, script: bytes) -> Login:
        """Raises LoginFailed."""
        with self._lock:
            entry = self._entries[route]
        with entry.lock:
            if entry.login is None or entry.login.lost is not None:
                entry.login = self._log_in(route, script)
            with self._lock:
                self._users[entry.login] += 1
                return entry.login

    def release(self, login: Login) -> None:
        entry = self._entries[login.route]
        # A lost login is not handed out again, and its entry may be busy with the next.
        with entry.lock if login.lost is None else contextlib.nullcontext(), self._lock:
            self._users[login] -= 1
            if self._users[login]:
                return
            del self._users[login]
            if entry.login is login and login.lost is None:
                entry.login = None
        login.close()

    def disown(self) -> None:
        """In a forked child: let go of the parent's logins, which would otherwise outlive it."""
        self._lock = threading.Lock()
        for descriptor in (descriptor for login in self._users for descriptor in login.disown()):
            # Replaced rather than closed, as the objects that own these numbers may still close them.
            with open(os.devnull) as null:
                os.dup2(null.fileno(), descriptor, inheritable=False)

    def _log_in(self, route: Route, script: bytes) -> Login:
        async def make_login() -> Login:
            return Login(self._connector, connection, script, silence)

        silence = _silence()
        connection = self._connector.connect(route, script, bootstrap.program("main", silence=silence))
        return self._connector.run(make_login())


def _silence() -> float:
    """How long a login with no lease may be cut off before both ends give it up."""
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
