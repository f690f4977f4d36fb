"""The driver's end of one relay. Its state belongs to the loop; methods without an underscore are for other threads."""

import asyncio
import contextlib
import itertools
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from managers import certificates
from managers.launch import ManagerError
from managers.remote import farewell
from managers.remote.connection import Connection, stray_output
from managers.remote.connector import Connector
from managers.remote.relay.mux import WINDOW, Mux, MuxSocket, beat_interval
from managers.remote.relay.resumable import Garbled
from managers.remote.search import RelayClaim, RelayGone, RelaySearch
from managers.shell_base import LoginLost

# Keeps the driver's mux connected to the relay, over one SSH connection after another. It runs on the loop.


@dataclass
class _Outage:
    how: str
    search: RelaySearch | None = None
    user_was_asked: bool = False


class Downlink:
    """Keeps the driver's mux connected to the relay.

    `on_end` gets why the login has ended, and whether the relay may still be waiting for it.
    """

    def __init__(
        self,
        connector: Connector,
        mux: Mux,
        connection: Connection,
        silence: float,
        notify: Callable[[str], None],
        on_end: Callable[[str, bool], None],
    ) -> None:
        self.connection = connection
        self.claim: RelayClaim | None = None
        self.lease = 0.0
        """The seconds for which the login may be down. 0 until there is a claim."""
        self._loop = asyncio.get_running_loop()
        self._connector, self._mux, self._silence = connector, mux, silence
        self._notify, self._on_end = notify, on_end
        self._host = connection.route.destination
        self._interval = beat_interval(silence)
        self._heard_at = time.monotonic()
        self._missed = 0
        self._outage: _Outage | None = None
        self._stopped = False

    def start(self) -> None:
        self._use(self.connection)
        self._beat()

    def stop(self) -> None:
        self._stopped = True
        self._call_off_search()
        self._mux.line.disconnect()
        self.connection.abort()

    def is_late(self) -> bool:
        """Whether a heartbeat is overdue: the first sign of an outage. For any thread."""
        return self._outage is not None or time.monotonic() > self._heard_at + 1.5 * self._interval

    def is_down(self, seconds: float) -> bool:
        """Whether nothing has come for this long. For any thread."""
        # Counts missed heartbeats, so that a stall of the driver does not look like a silent host.
        return self._missed * self._interval >= seconds

    def _use(self, connection: Connection) -> None:
        self.connection = connection
        self._mux.line.connect(connection.write)
        connection.hand_to(self._feed, self._disconnected)

    def _feed(self, data: bytes) -> None:
        self._heard_at, self._missed = time.monotonic(), 0
        if self._outage is not None:
            self._call_off_search()
            self._outage = None
            self._notify(f"The SSH login to {self._host} is back.")
        try:
            self._mux.feed(data)
        except Garbled as junk:
            self._on_end(f"{stray_output(junk)}.", True)

    def _disconnected(self) -> None:
        self._mux.line.disconnect()
        how = str(self.connection.ending)
        if self.lease:
            self._search(how)
        else:
            self._on_end(f"{how}.", True)

    def _beat(self) -> None:
        if self._stopped:
            return
        self._missed = 0 if self._mux.beat() else self._missed + 1
        outage = self._outage
        if self.lease and self.is_down(self.lease) and outage is not None:
            obstacle = outage.search.obstacle if outage.search else ""
            self._on_end(f"{outage.how}, and it was not back within the lease of {self.lease:g} s. {obstacle}", False)
        elif not self.lease and self.is_down(self._silence):
            self._on_end(f"nothing came from it for {self._silence:g} s.", True)
        elif self.lease and self.is_down(self._patience) and (outage is None or outage.search is None):
            self._search(f"nothing came from it for {self._patience:.2g} s")
        self._loop.call_later(self._interval, self._beat)

    @property
    def _patience(self) -> float:
        """How long a connection may be silent before another is tried beside it."""
        return min(self._silence, self.lease) / 3

    def _search(self, how: str) -> None:
        assert self.claim is not None
        if self._outage is None:
            self._outage = _Outage(how)
            self._notify(f"The SSH login to {self._host} is down: {how}. Logging in again for up to {self.lease:g} s.")
        self._call_off_search()
        search = RelaySearch(
            self._connector,
            self.claim,
            self._patience,
            silent_master=self.connection.master if self.connection.ending is None else None,
            ask_user=lambda request: self._loop.call_soon_threadsafe(self._ask_user, search, request),
        )
        with contextlib.suppress(RuntimeError):  # No thread could be started. A later heartbeat tries again.
            threading.Thread(target=self._run_search, args=(search,), name="workers-ssh-search", daemon=True).start()
            self._outage.search = search

    def _run_search(self, search: RelaySearch) -> None:
        try:
            if connection := search.run():
                self._loop.call_soon_threadsafe(self._found, search, connection)
        except RelayGone as gone:
            self._loop.call_soon_threadsafe(self._gone, str(gone))

    def _ask_user(self, search: RelaySearch, request: str) -> None:
        if self._outage is not None and self._outage.search is search and not self._outage.user_was_asked:
            self._outage.user_was_asked = True
            self._notify(request)

    def _found(self, search: RelaySearch, connection: Connection) -> None:
        if self._outage is None or self._outage.search is not search:
            connection.abort()
            return
        self._outage.search, self._missed = None, 0
        self.connection.abort()
        self._use(connection)

    def _gone(self, how: str) -> None:
        self._on_end(f"{how}.", False)

    def _call_off_search(self) -> None:
        if self._outage is not None and self._outage.search is not None:
            self._outage.search.call_off()
            self._outage.search = None


# The login

Message = dict[str, Any]

_LEAVING_TIME = 2


class RelayRefused(ManagerError):
    """The relay could not do what it was asked."""


@dataclass(frozen=True, eq=False)
class User:
    """One user of a shared login."""

    lease: float
    notify: Callable[[str], None] | None
    is_wanted: Callable[[], bool] | None
    is_for_connections: bool = False
    """Whether this user's lease is only for the connections that it dials, and need not outlast them."""


class Login:
    def __init__(self, connector: Connector, connection: Connection, script: bytes, silence: float) -> None:
        """Must be called on the loop."""
        self.route, self.silence = connection.route, silence
        self.environment: Mapping[str, str] = connection.greeting["environment"]
        self.lost: str | None = None
        """Why the login ended, once it has."""
        self.handlers: dict[int, Callable[[Message], None]] = {}
        """The handler for the events of each process, listener or dial. They are called on the loop."""
        self.new_key = itertools.count(1).__next__
        self._loop = asyncio.get_running_loop()
        self._connector, self._script = connector, script
        self._users: set[User] = set()
        self._replies: dict[int, Future[Any]] = {}
        self._attaching: set[asyncio.Task[Any]] = set()
        self._claiming = threading.Lock()
        self._call_off_farewell: Callable[[], None] | None = None
        self._relay_may_wait = True
        self._terms = 0.0, True
        """The `lease` and `is_for_connections` that the relay was last told."""
        self._over = threading.Event()
        self._mux = Mux(self._dispatch)
        self.link = Downlink(connector, self._mux, connection, silence, self._notify, self._lose)
        self.link.start()

    def join(self, user: User, call: Callable[..., Any]) -> None:
        """Add a user of the login. `call` is how that user waits for the relay. Raises ManagerError."""
        if user.lease:
            try:
                self._make_claim(call)
            except RelayRefused as error:
                if user.notify:
                    user.notify(f"The SSH login to {self.route.destination} cannot be resumed if it breaks. {error}")
        self._loop.call_soon_threadsafe(self._change_users, self._users.add, user)

    def part(self, user: User) -> None:
        if self.lost is None:
            self._loop.call_soon_threadsafe(self._change_users, self._users.discard, user)

    def ask(self, method: str, **arguments: object) -> Future[Any]:
        """Run a method of the relay. This, or else its future, raises LoginLost or RelayRefused."""
        self.check()
        reply: Future[Any] = Future()
        self._loop.call_soon_threadsafe(self._ask, reply, method, arguments)
        return reply

    def check(self) -> None:
        if self.lost is not None:
            raise LoginLost(self.lost)

    def attach(self, connection: Message) -> socket.socket:
        """The driver's end of a connection that the relay has announced. Handlers call this."""
        stream = MuxSocket(self._mux, connection["stream"])
        try:
            ours, theirs = socket.socketpair()
        except OSError:
            stream.connection_lost(None)
            raise
        for end in (ours, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, WINDOW)
        task = self._loop.create_task(self._loop.create_connection(lambda: stream, sock=ours))
        self._attaching.add(task)
        task.add_done_callback(self._attaching.discard)
        return theirs

    def close(self) -> None:
        """End the relay. If it cannot be told at once, that goes on in the background."""
        if self.lost is None:
            with contextlib.suppress(LoginLost):
                leaving = self.ask("leave")
                if self.link.connection.ending is None and wait([leaving], _LEAVING_TIME).done:
                    self._relay_may_wait &= leaving.exception() is not None
            self._loop.call_soon_threadsafe(self._end, "closed.")
            self._over.wait(_LEAVING_TIME)
        call_off, self._call_off_farewell = self._call_off_farewell, None
        if call_off and self._relay_may_wait:
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting, so the janitor will do it.
                threading.Thread(target=self._say_goodbye, args=(call_off,), name="workers-ssh", daemon=True).start()
        elif call_off:
            call_off()

    def disown(self) -> tuple[int, ...]:
        """Leave the login to the parent, in a forked child. Returns the descriptors that would keep it open."""
        self.lost, self._call_off_farewell = self.lost or "This SSH login belongs to the parent process.", None
        return self.link.connection.descriptors

    def _make_claim(self, call: Callable[..., Any]) -> None:
        """Get what a later login needs to find the relay.

        It runs in the user's thread. The farewell is arranged before the relay is ever told to wait.
        """
        with self._claiming:
            if self.link.claim is None:
                key = certificates.make(locked=False)[0].decode()
                place = call("open_door", key=key)
                claim = RelayClaim(self.route, self._script.decode(), key=key, **place)
                self._call_off_farewell = farewell.arrange(claim)
                self.link.claim = claim

    def _say_goodbye(self, call_off: Callable[[], None]) -> None:
        assert self.link.claim is not None
        farewell.say_goodbye(self._connector, self.link.claim)
        call_off()

    def _change_users(self, change: Callable[[User], None], user: User) -> None:
        change(user)
        lease = max((user.lease for user in self._users), default=0) if self.link.claim else 0
        is_for_connections = all(user.is_for_connections for user in self._users if user.lease)
        if (lease, is_for_connections) != self._terms:
            self.link.lease, self._terms = lease, (lease, is_for_connections)
            self._ask(Future(), "hold", {"lease": lease, "is_for_connections": is_for_connections})

    def _notify(self, text: str) -> None:
        told: list[Callable[[str], None]] = []
        for notify in (user.notify for user in self._users):
            if notify and notify not in told:  # The launches of one cluster have the same.
                told.append(notify)
                self._loop.call_soon(notify, text)

    def _lose(self, how: str, relay_may_wait: bool) -> None:
        self._relay_may_wait &= relay_may_wait
        self._end(f"lost: {how.strip()}")

    def _end(self, ending: str) -> None:
        if self.lost is not None:
            return
        printed = self.link.connection.printed()
        self.lost = f"The SSH login to {self.route.destination} was {ending}"
        self.lost += f" It printed:\n{printed}" if printed else ""
        self._mux.close()
        self.link.stop()
        while self._replies:
            self._replies.popitem()[1].set_exception(LoginLost(self.lost))
        self._over.set()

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
        if message["event"] == "reply":
            reply = self._replies.pop(message["key"])
            if "error" in message:
                reply.set_exception(RelayRefused(f"On {self.route.destination}: {message['error']}"))
            else:
                reply.set_result(message["result"])
        else:
            try:
                self.handlers.get(message["key"], self._turn_away)(message)
            except Exception as error:  # An error in one connection must not end the shared login.
                self._loop.call_exception_handler({"message": f"SSH relay: {message['event']}", "exception": error})

    def _turn_away(self, message: Message) -> None:
        if message["event"] == "connection":
            MuxSocket(self._mux, message["stream"]).connection_lost(None)
