"""Logs in again and again, until a login reaches a waiting relay."""

import json
import math
import shlex
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from managers.launch import ManagerError
from managers.remote import bootstrap, transport
from managers.remote.connection import Connection
from managers.remote.connector import Connector
from managers.remote.destination import Destination, Route, SshSettings
from managers.remote.relay import bridge

# All that a later login needs to find a waiting relay, and to prove that it is the owner's.


@dataclass(frozen=True)
class RelayClaim:
    route: Route
    script: str
    """The shell script that starts a Python on the far side."""
    machine: str
    hosts: list[str]
    port: int
    key: str = field(repr=False)

    def bridge(self, patience: float) -> bytes:
        """The program for a later login. It gives up a driver that has been cut off for `patience` seconds."""
        place = {"machine": self.machine, "hosts": self.hosts, "port": self.port}
        return bootstrap.program("bridge", **place, key=self.key, patience=patience)

    def to_line(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_line(cls, line: str) -> "RelayClaim":
        fields = json.loads(line)
        route = fields.pop("route")
        command = route["ssh_command"] and tuple(route["ssh_command"])
        return cls(Route(Destination(**route["destination"]), route["config"], command), **fields)


# The search

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_FIRST_REFUSED_PAUSE, _LONGEST_REFUSED_PAUSE = 5.0, 120.0
"""The seconds to wait after a refused login. Sites ban an address from which many logins fail."""
_REFUSALS = (transport.DENIED, transport.UNKNOWN_KEY, transport.CHANGED_KEY, transport.REVOKED_KEY)


class RelayGone(ManagerError):
    """A login reached the relay's machine, and the relay is no longer there."""


class RelaySearch:
    """Logs in until it reaches the relay. Logins go around `silent_master`, a master connection that is silent."""

    def __init__(
        self,
        connector: Connector,
        claim: RelayClaim,
        patience: float,
        *,
        silent_master: tuple[int, int] | None = None,
        ask_user: Callable[[str], object] = lambda request: None,
    ) -> None:
        self.obstacle = ""
        """Why the last try failed."""
        self._connector, self._claim, self._program = connector, claim, claim.bridge(patience)
        self._silent_master, self._ask_user = silent_master, ask_user
        self._called_off = threading.Event()

    def run(self, seconds: float = math.inf) -> Connection | None:
        """A connection to the relay, or None if the time is up or it was called off. Blocks. Raises RelayGone."""
        deadline, route = time.monotonic() + seconds, self._claim.route
        settings = SshSettings.read(route)
        pause, refused_pause = _FIRST_PAUSE, _FIRST_REFUSED_PAUSE
        while not self._called_off.is_set() and time.monotonic() < deadline:
            master = settings.master()
            around = master is not None and master == self._silent_master
            wait, pause = pause, min(2 * pause, _LONGEST_PAUSE)
            try:
                connection = self._connector.connect(
                    route.without_master() if around else route, self._claim.script.encode(), self._program
                )
            except transport.LoginFailed as failure:
                self.obstacle = failure.reason
                if failure.cause in _REFUSALS:
                    self._ask_user(self._request(failure, settings, around))
                    wait, refused_pause = refused_pause, min(2 * refused_pause, _LONGEST_REFUSED_PAUSE)
            else:
                if self._has_found(connection):
                    return connection
            until = min(time.monotonic() + wait, deadline)
            # A new master connection means that the user has logged in.
            while time.monotonic() < until and settings.master() in (master, None):
                if self._called_off.wait(_FIRST_PAUSE):
                    break
        return None

    def call_off(self) -> None:
        self._called_off.set()

    def _has_found(self, connection: Connection) -> bool:
        greeting, machine = connection.greeting, self._claim.machine
        if greeting["outcome"] == bridge.FOUND:
            return True
        self._connector.loop.call_soon_threadsafe(connection.abort)
        if greeting["outcome"] == bridge.GONE:
            raise RelayGone(f"its relay on {machine} has ended, because the lease ran out or it was killed")
        self.obstacle = f"A new login landed on {greeting['machine']}, and could not reach the relay on {machine}"
        self.obstacle += f": {greeting['error']}."
        return False

    def _request(self, failure: transport.LoginFailed, settings: SshSettings, around: bool) -> str:
        route = self._claim.route
        if failure.cause != transport.DENIED:
            return f"{failure.reason} {failure.fix}"
        if not settings.shares_logins:
            return f"{route.destination} no longer accepts your keys. Load or renew yours, as with `ssh-add`."
        first = f"`{shlex.join(route.ssh('-O', 'exit'))}` and then " if around else ""
        return (
            f"Logging in to {route.destination} again needs your password or second factor."
            f" Run {first}`{shlex.join(route.ssh())}` in another terminal, and keep it open."
        )
