"""The sockets through which a user's clusters on this machine can be watched.

Their names are abstract, as Linux calls it: there is no file, and a name goes when its process does, however that ends.
"""

import contextlib
import itertools
import os
import re
import socket
import sys
from typing import NamedTuple

from workers.net import unix
from workers.version import VERSION

_numbers = itertools.count(1)


class Address(NamedTuple):
    user: int
    version: str
    pid: int
    number: int
    """Among the clusters of its process."""
    script: str

    @property
    def name(self) -> str:
        return f"{self.script}:{self.pid}" + (f".{self.number}" if self.number > 1 else "")

    @property
    def path(self) -> bytes:
        return "/".join(["\0hpc-workers", *map(str, self)]).encode()


def listen() -> socket.socket:
    """Raises OSError, also where there are no such sockets."""
    if sys.platform != "linux":
        raise OSError("abstract names need Linux")
    script = "notebook" if "ipykernel" in sys.modules else os.path.basename("".join(sys.argv[:1]))
    script = re.sub(r"[^\w.-]", "_", script, flags=re.ASCII)[:30] if script not in ("", "-", "-c") else "python"
    return unix.listen(Address(os.geteuid(), VERSION, os.getpid(), next(_numbers), script).path)


def of_the_owner(sock: socket.socket) -> socket.socket | None:
    """Anybody can connect to an abstract name. The connection of another user is closed unread."""
    if unix.is_of_this_user(sock):
        return unix.quiet(sock)
    sock.close()
    return None


def listed() -> list[Address]:
    """Anybody can take such a name too, so `dial` checks who has."""
    if sys.platform != "linux":
        return []
    pattern = rf" @hpc-workers/{os.geteuid()}/([\w.+-]+)/(\d+)/(\d+)/([\w.-]+)$"
    with contextlib.suppress(OSError), open("/proc/net/unix", encoding="ascii", errors="replace") as sockets:
        found = set(re.findall(pattern, sockets.read(), re.MULTILINE | re.ASCII))
        return sorted(Address(os.geteuid(), version, int(pid), int(n), script) for version, pid, n, script in found)
    return []


def dial(address: Address) -> socket.socket | None:
    """None unless the process that it names listens there, and is this user's."""
    return unix.dial(address.path, address.pid)
