"""What OpenSSH makes of the user's configuration for one host, and whether asyncssh would do the same."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from managers.remote.destination import Route

# Any other value of these needs OpenSSH. `ssh -G` leaves out the ones that are unset.
_PLAIN = {
    "stricthostkeychecking": {"ask", "true", "yes"},
    "gssapikeyexchange": {"no"},
    "gssapidelegatecredentials": {"no"},
    "hostbasedauthentication": {"no"},
    "verifyhostkeydns": {"false", "no"},
    "canonicalizehostname": {"false", "no"},
    "controlpath": {"none"},
    "proxycommand": {"none"},
    "proxyjump": {"none"},
    "knownhostscommand": {"none"},
    "revokedhostkeys": {"none"},
    "pkcs11provider": {"none"},
    "bindinterface": {"none"},
}


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, str] = field(default_factory=dict)
    """Empty when there is no OpenSSH to ask."""
    refused: bool = False
    """OpenSSH found fault with the configuration."""

    @classmethod
    def read(cls, route: Route) -> "Settings":
        argv = route.ssh("-G", "-T")
        if Path(argv[0]).stem.lower() != "ssh":
            return cls()  # Another program might log in instead of answering.
        try:
            done = subprocess.run(
                argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, start_new_session=True
            )
        except (OSError, subprocess.TimeoutExpired):
            return cls()
        lines = (line.partition(" ") for line in os.fsdecode(done.stdout).splitlines())
        return cls({name: value for name, _, value in lines}, refused=done.returncode != 0)

    @property
    def need_openssh(self) -> bool:
        return self.refused or any(self.values[name] not in _PLAIN[name] for name in _PLAIN.keys() & self.values.keys())

    @property
    def accept_new_keys(self) -> bool:
        return self.values.get("stricthostkeychecking") in ("accept-new", "false", "no")

    @property
    def connect_timeout(self) -> int:
        given = self.values.get("connecttimeout", "")
        return int(given) if given.isdigit() and int(given) else 15

    @property
    def shares_logins(self) -> bool:
        return self.values.get("controlpath", "none") != "none"

    def master(self) -> tuple[int, int] | None:
        """What tells the user's open master connection from any other. None if there is none."""
        try:
            found = os.stat(os.path.expanduser(self.values["controlpath"])) if self.shares_logins else None
        except OSError:
            return None
        return found and (found.st_ino, found.st_mtime_ns)

    @property
    def first_server(self) -> str:
        """Equal for logins whose first hop is the same sshd."""
        jump = self.values.get("proxyjump", "").split(",")[0]
        return jump or self.values.get("proxycommand") or f"{self.values.get('hostname')}:{self.values.get('port')}"
