"""The Shell behind SSH."""

import socket
import threading
from collections.abc import Callable, Mapping, Sequence

from managers.launch import ManagerError, Request
from managers.remote.destination import Route
from managers.remote.login import Message, User
from managers.remote.pool import current_pool
from managers.remote.use import Use
from managers.shell_base import OUTPUT_LIMIT, Completed, Overlay, Process, Shell

_PATIENCE = 3


class RemoteShell(Shell):
    def __init__(self, host: str, route: Route, script: bytes, user: User) -> None:
        self.host = host
        self._pool = current_pool()
        self._login = self._pool.acquire(route, script)
        self._listening, self._closing = threading.Lock(), threading.Lock()
        self._listeners: dict[tuple[str, bool], tuple[int, str]] = {}
        self._use = Use(self._login, user)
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
    def __init__(self, use: Use, argv: Sequence[str], stdin: str, env: Overlay) -> None:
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
