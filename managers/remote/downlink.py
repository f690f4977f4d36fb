"""Keeps the driver's mux connected to the relay, over one SSH connection after another. It runs on the loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from managers.remote.claim import Claim
from managers.remote.connection import Connection, stray_output
from managers.remote.connector import Connector
from managers.remote.relay.mux import Mux, beat_interval
from managers.remote.relay.resumable import Garbled
from managers.remote.search import RelayGone, Search


@dataclass
class _Outage:
    how: str
    search: Search | None = None
    user_was_asked: bool = False


class Downlink:
    """`on_end` gets why the login has ended, and whether the relay may still be waiting for it."""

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
        self.claim: Claim | None = None
        self.lease = 0.0
        """0 until there is a claim."""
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
        search = Search(
            self._connector,
            self.claim,
            self._patience,
            silent_master=self.connection.master if self.connection.ending is None else None,
            ask_user=lambda request: self._loop.call_soon_threadsafe(self._ask_user, search, request),
        )
        with contextlib.suppress(RuntimeError):  # No thread could be started. A later heartbeat tries again.
            threading.Thread(target=self._run_search, args=(search,), name="workers-ssh-search", daemon=True).start()
            self._outage.search = search

    def _run_search(self, search: Search) -> None:
        try:
            if connection := search.run():
                self._loop.call_soon_threadsafe(self._found, search, connection)
        except RelayGone as gone:
            self._loop.call_soon_threadsafe(self._gone, str(gone))

    def _ask_user(self, search: Search, request: str) -> None:
        if self._outage is not None and self._outage.search is search and not self._outage.user_was_asked:
            self._outage.user_was_asked = True
            self._notify(request)

    def _found(self, search: Search, connection: Connection) -> None:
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
