"""Where a login goes, and what OpenSSH makes of the user's configuration for it."""

import ipaddress
import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from managers.base import PathLike

# Where a login goes, and how the user wants it made.

_FORM = re.compile(r"(?:(?P<user>\S+)@)?(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:\[\]@]+))(?::(?P<port>[^:]*))?")
# OpenSSH pastes names into ProxyCommand and Match exec, which a shell runs.
_HOST = re.compile(r"\w[\w.%+/=-]*")
_USER = re.compile(r"\w[\w.%+/=@:\\-]*")


@dataclass(frozen=True)
class Destination:
    host: str
    user: str | None = None
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Destination":
        """Read `[user@]host[:port]`. Raises ValueError."""
        user, _, bare = text.rpartition("@")
        if ":" in bare and is_ip_address(bare):
            host, port = bare, None
        elif form := _FORM.fullmatch(text):
            host, port = form["v6"] or form["host"], form["port"]
            if not (is_ip_address(host) if form["v6"] else _HOST.fullmatch(host)):
                raise ValueError(f"{text!r}: {host!r} is not a host name or an address")
        else:
            raise ValueError(f"{text!r} is not of the form [user@]host[:port], with an IPv6 address in brackets")
        if user and not _USER.fullmatch(user):
            raise ValueError(f"{text!r}: {user!r} is not a user name")
        if port is not None and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
            raise ValueError(f"{text!r}: the port must be a number from 1 to 65535, not {port!r}")
        return cls(host, user or None, None if port is None else int(port))

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return (f"{self.user}@" if self.user else "") + host + (f":{self.port}" if self.port else "")


@dataclass(frozen=True)
class Route:
    """All that tells one login from another."""

    destination: Destination
    config: str | None
    ssh_command: tuple[str, ...] | None

    @classmethod
    def of(cls, host: str, config: PathLike | None, ssh_command: str | Sequence[PathLike] | None) -> "Route":
        """The route that these options describe. Raises ValueError if one of them is wrong."""
        command = None if ssh_command is None else command_words(ssh_command)
        path = None if config is None else os.path.abspath(os.path.expanduser(config))
        if path is not None and not os.path.exists(path):
            raise ValueError(f"there is no ssh_config file at {path}")
        return cls(Destination.parse(host), path, command)

    def without_master(self) -> "Route":
        return replace(self, ssh_command=(*(self.ssh_command or ["ssh"]), "-S", "none"))

    def ssh(self, *options: str) -> list[str]:
        """The ssh command line, up to the remote command. The user's own options come first, and so they win."""
        given = {"-F": self.config, "-l": self.destination.user, "-p": self.destination.port}
        flags = [word for flag, value in given.items() if value is not None for word in (flag, str(value))]
        return [*(self.ssh_command or ["ssh"]), *flags, *options, self.destination.host]


def command_words(ssh_command: str | Sequence[PathLike]) -> tuple[str, ...]:
    """The words of `ssh_command`. Raises ValueError if it is empty or cannot be split."""
    if isinstance(ssh_command, str):
        ssh_command = shlex.split(ssh_command.replace("\\", "\\\\") if os.name == "nt" else ssh_command)
    if not ssh_command:
        raise ValueError("ssh_command is empty. Give the program, as in ssh_command='ssh'.")
    return tuple(os.fspath(word) for word in ssh_command)


def is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


# What OpenSSH makes of the user's configuration for one host, and whether asyncssh would do the same.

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
class SshSettings:
    values: Mapping[str, str] = field(default_factory=dict)
    """The settings that `ssh -G` prints. Empty when there is no OpenSSH to ask."""
    refused: bool = False
    """Whether OpenSSH found fault with the configuration."""

    @classmethod
    def read(cls, route: Route) -> "SshSettings":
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
        """A key that is equal for logins whose first hop is the same sshd."""
        jump = self.values.get("proxyjump", "").split(",")[0]
        return jump or self.values.get("proxycommand") or f"{self.values.get('hostname')}:{self.values.get('port')}"
