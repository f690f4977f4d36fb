"""Where a login goes, and how the user wants it made."""

import ipaddress
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from managers.base import PathLike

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
        """Raises ValueError."""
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
    """Raises ValueError."""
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
