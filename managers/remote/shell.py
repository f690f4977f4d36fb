"""The Shell behind SSH."""

import contextlib
import os
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import Any

from managers.base import PathLike
from managers.launch import ManagerError, Request
from managers.remote import bootstrap
from managers.remote.connector import Connector
from managers.remote.destination import Route
from managers.remote.login import Login, Message, User
from managers.shell_base import OUTPUT_LIMIT, Completed, Overlay, Process, Shell

# This process's logins: one for each route, shared by all who use it.


@dataclass
class _PoolSlot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    login: Login | None = None


class LoginPool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connector = Connector()
        self._entries: defaultdict[Route, _PoolSlot] = defaultdict(_PoolSlot)
        self._users: Counter[Login] = Counter()

    def acquire(self, route: Route, script: bytes) -> Login:
        """The route's shared login, which is made if there is none. Raises LoginFailed."""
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
        """Let go of the parent's logins in a forked child. They would otherwise outlive the parent."""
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


_pools = [LoginPool()]


def current_pool() -> LoginPool:
    return _pools[-1]


def _after_fork() -> None:
    # The old pool is kept: collecting it would unregister its descriptors from the epoll shared with the parent.
    current_pool().disown()
    _pools.append(LoginPool())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


# One use of a shared login: it decides how long its calls wait for a login that is down.

_LOOK_EVERY = 0.1
_CLEANING_PATIENCE = 2
"""The seconds for which cleaning up waits for a silent login."""


class GivenUp(ManagerError):
    """A call has stopped waiting for the login. That lives on, and may still carry the call out."""


class LoginUse:
    def __init__(self, login: Login, user: User) -> None:
        self.login, self.user = login, user
        self.closed = False

    def call(self, method: str, **arguments: object) -> Any:
        """Run a method of the relay. Raises LoginLost, RelayRefused or GivenUp."""
        self._check_patience()
        reply = self.login.ask(method, **arguments)
        while not wait([reply], _LOOK_EVERY).done:
            self._check_patience()
        return reply.result()

    def attempt(self, method: str, seconds: float, **arguments: object) -> bool:
        """Run a relay's method to clean up. Says whether it was done in time; if not, it is once the login is back."""
        with contextlib.suppress(ManagerError):
            reply = self.login.ask(method, **arguments)
            for _ in range(round(seconds / _LOOK_EVERY)):
                if wait([reply], _LOOK_EVERY).done:
                    return reply.exception() is None
                if self._is_too_slow_for_cleaning():
                    break
        return False

    def _is_too_slow_for_cleaning(self) -> bool:
        link = self.login.link
        return link.connection.ending is not None or link.is_down(_CLEANING_PATIENCE)

    def _check_patience(self) -> None:
        login = self.login
        login.check()
        cleaning_up = self.closed or (self.user.is_wanted is not None and not self.user.is_wanted())
        impatient = cleaning_up and self._is_too_slow_for_cleaning()
        # Where nobody has a lease, the login itself ends after that silence.
        held_for_others = not self.user.lease and login.link.lease and login.link.is_down(login.silence)
        if impatient or held_for_others:
            raise GivenUp(f"The SSH login to {login.route.destination} is down. Try again when it is back.")


# The shell

_PATIENCE = 3


class RemoteShell(Shell):
    def __init__(
        self,
        host: str,
        config: PathLike | None,
        ssh_command: str | Sequence[PathLike] | None,
        python: str | None,
        setup: Sequence[str],
        user: User,
    ) -> None:
        """The arguments are those of `managers.shell.open_shell`."""
        try:
            route = Route.of(host, config, ssh_command)
        except ValueError as error:
            raise ManagerError(f"Cannot log in: {error}") from None
        self.host = host
        self._pool = current_pool()
        self._login = self._pool.acquire(route, bootstrap.script(python, setup))
        self._listening, self._closing = threading.Lock(), threading.Lock()
        self._listeners: dict[tuple[str, bool], tuple[int, str]] = {}
        self._use = LoginUse(self._login, user)
        try:
            self._login.join(user, self._use.call)
        except BaseException:
            self.close()
            raise

    def run(self, argv: Sequence[str], *, stdin: str = "", env: Overlay = None, timeout: float = 60) -> Completed:
        code, out, err = self._use.call("run", argv=list(argv), stdin=stdin, env=dict(env or {}), timeout=timeout)
        return Completed(tuple(argv), code, out, err)

    def start(self, argv: Sequence[str], *, stdin: str = "", env: Overlay = None) -> Process:
        return _RemoteProcess(self._use, argv, stdin, env)

    def environment(self) -> Mapping[str, str]:
        return self._login.environment

    def address(self, request: Request, *, loopback: bool = False) -> str:
        with self._listening:
            if (request.name, loopback) not in self._listeners:
                key = self._login.new_key()
                self._login.handlers[key] = lambda connection: request.accept(self._login.attach(connection))
                self._listeners[request.name, loopback] = key, self._use.call("listen", key=key, loopback=loopback)
            return self._listeners[request.name, loopback][1]

    def dial(self, host: str, port: int, timeout: float) -> socket.socket:
        made: list[socket.socket] = []
        key = self._login.new_key()
        self._login.handlers[key] = lambda connection: made.append(self._login.attach(connection))
        try:
            self._use.call("dial", key=key, host=host, port=port, timeout=timeout)
        except ManagerError as error:
            raise ConnectionError(str(error)) from None
        finally:
            del self._login.handlers[key]
        if not made:
            raise ConnectionError("the driver could not open another socket")
        made[0].settimeout(timeout)
        return made[0]

    def guard(self, argv: Sequence[str], *, env: Overlay = None) -> Callable[[], None]:
        key = self._login.new_key()
        self._use.call("guard", key=key, argv=list(argv), env=dict(env or {}))
        return lambda: self._undo(key)

    def is_cut_off(self) -> bool:
        return self._login.lost is None and self._login.link.is_late()

    def close(self) -> None:
        with self._closing:
            if self._use.closed:
                return
            self._use.closed = True
        with self._listening:
            for key, _ in self._listeners.values():
                del self._login.handlers[key]
                self._undo(key)
        self._login.part(self._use.user)
        self._pool.release(self._login)

    def _undo(self, key: int) -> None:
        self._use.attempt("undo", _PATIENCE, key=key)


class _RemoteProcess(Process):
    def __init__(self, use: LoginUse, argv: Sequence[str], stdin: str, env: Overlay) -> None:
        self._use, self._login = use, use.login
        self._key = self._login.new_key()
        self._printed = bytearray()
        self._code: int | None = None
        self._ended = threading.Event()
        self._login.handlers[self._key] = self._hear
        self.pid = use.call("start", key=self._key, argv=list(argv), stdin=stdin, env=dict(env or {}))

    def poll(self) -> int | None:
        if self._code is None:
            self._login.check()
        return self._code

    def output(self) -> str:
        return bytes(self._printed).decode(errors="replace").replace("\r\n", "\n")

    def stop(self, grace: float = 2.0) -> None:
        if self._use.attempt("stop", grace + _PATIENCE, key=self._key, grace=grace):
            self._ended.wait(_PATIENCE)

    def _hear(self, message: Message) -> None:
        if message["event"] == "output":
            self._printed += message["data"].encode("latin-1")
            del self._printed[:-OUTPUT_LIMIT]
        else:
            self._code = message["code"]
            self._ended.set()
            del self._login.handlers[self._key]
