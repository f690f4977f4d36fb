"""What lies between a login and the SSH implementation that carries it. All of it runs on the logins' event loop."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from managers.launch import ManagerError
from managers.remote.bootstrap import NO_PYTHON
from managers.remote.destination import Route

# Why a login could not be made, in the same words for both transports.

UNKNOWN_KEY = (
    "its host key is unknown",
    "Run `{ssh}` once, check the fingerprint against the one that the site publishes, and accept it.",
)
CHANGED_KEY = (
    "its host key has changed, so another machine may be answering in its place",
    "If the site confirms a new key, remove the old one with `ssh-keygen -R`, then run `{ssh}` once and accept it.",
)
REVOKED_KEY = ("its host key is marked as revoked", "Ask the site's administrators.")
DENIED = (
    "it accepted none of your keys, and no password or passphrase is ever asked for",
    "Check the user name, and load your key with `ssh-add`. For a password or a second factor, set ControlMaster and "
    "ControlPath in your ssh_config and keep `{ssh}` open: that login is then reused.",
)
UNREACHABLE = (
    "it cannot be reached",
    "Check the name and port, and whether a VPN or ProxyJump is needed. Try `{ssh}`.",
)
TOO_SLOW = (
    "it did not answer in time",
    "Check that `{ssh} true` ends at once and asks nothing. For a slow host, raise ConnectTimeout in your ssh_config.",
)
NO_INTERPRETER = ("it has no Python on its PATH", "Name one with python=, or load one with setup=.")
OTHER = (
    "the login ended before it was ready",
    "Check that `{ssh} true` works, and that no startup file exits or reads input.",
)

_SIGNS = {
    "REVOKED HOST KEY": REVOKED_KEY,
    "IDENTIFICATION HAS CHANGED": CHANGED_KEY,
    "Host key verification failed": UNKNOWN_KEY,
    "Permission denied (": DENIED,
    "Too many authentication failures": DENIED,
    "Could not resolve hostname": UNREACHABLE,
    "ssh: connect to host": UNREACHABLE,
    "timed out": TOO_SLOW,
    NO_PYTHON: NO_INTERPRETER,
}


class LoginFailed(ManagerError):
    def __init__(self, route: Route, cause: tuple[str, str], detail: str = "") -> None:
        self.cause = cause
        self.reason = f"Could not log in to {route.destination}: {cause[0]}."
        self.detail = detail.replace("\r", "").strip()
        self.fix = cause[1].format(ssh=shlex.join(route.ssh()))
        super().__init__("\n".join(filter(None, [self.reason, self.detail, self.fix])))


def diagnose(route: Route, printed: str) -> LoginFailed:
    """The failure of a login that ended, from what it printed."""
    return LoginFailed(route, next((cause for sign, cause in _SIGNS.items() if sign in printed), OTHER), printed)


# The transport


class Receiver(Protocol):
    def received(self, data: bytes) -> None:
        """Called with the remote command's standard output."""

    def complained(self, data: bytes) -> None:
        """Called with the remote command's standard error, and SSH's own."""

    def ended(self, how: str) -> None: ...


@dataclass(frozen=True)
class Transport:
    """The means to write to the remote command's standard input, and to end the login."""

    write: Callable[[bytes], None]
    abort: Callable[[], None]
    descriptors: tuple[int, ...]
    """The file descriptors that keep the login open while any process holds them."""
