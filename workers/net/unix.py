"""Unix sockets between one user's processes on Linux, and those through which clusters can be watched."""

import contextlib
import itertools
import os
import re
import socket
import struct
import sys
from typing import Any, NamedTuple

from workers.version import VERSION

# A Unix socket between two processes of one user on one Linux machine. The kernel vouches for both ends.

_CREDENTIALS = struct.Struct("iII")
_BUFFER = 2 << 20
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
"""MSG_NOSIGNAL as a plain number, since combining members of the enum takes microseconds."""


class _Quiet(socket.socket):
    """A socket whose writes to a dead peer raise, also in a script that has asked to be killed by SIGPIPE."""

    def send(self, data: Any, flags: int = 0, /) -> int:
        return super().send(data, flags | _NO_SIGNAL)

    def sendmsg(self, buffers: Any, /, *_: Any) -> int:
        return super().sendmsg(buffers, (), _NO_SIGNAL)


def listen(name: bytes = b"") -> socket.socket:
    """Listen under an abstract name, by default of the kernel's choice, so no file is left. Raises OSError."""
    listener = _new_socket()
    try:
        listener.bind(name)
        listener.listen()
    except OSError:
        listener.close()
        raise
    return listener


def dial(name: bytes, pid: int) -> socket.socket | None:
    """A blocking socket, or None unless process `pid` listens under that name. Never waits."""
    sock = _new_socket()
    if sock.connect_ex(name) or not _leads_to(sock, pid):
        sock.close()
        return None
    sock.setblocking(True)
    return sock


def accept(listener: socket.socket, pid: int) -> socket.socket | None:
    """The connection that process `pid` has already made, if any. Those of others are closed unread."""
    for _ in range(socket.SOMAXCONN):
        try:
            sock = listener.accept()[0]
        except OSError:
            break
        if _leads_to(sock, pid):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
            return quiet(sock)
        sock.close()
    return None


def quiet(sock: socket.socket) -> socket.socket:
    return _Quiet(fileno=sock.detach())


def is_of_this_user(sock: socket.socket) -> bool:
    assert sys.platform == "linux"
    return _peer_of(sock)[1] == os.geteuid()


def _new_socket() -> socket.socket:
    if sys.platform != "linux":
        raise OSError("abstract names need Linux")
    sock = socket.socket(socket.AF_UNIX)
    sock.setblocking(False)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
    return sock


def _leads_to(sock: socket.socket, pid: int) -> bool:
    return _peer_of(sock)[0] == pid and is_of_this_user(sock)


def _peer_of(sock: socket.socket) -> tuple[int, ...]:
    """The ids of the peer's process, user and group."""
    assert sys.platform == "linux"
    return _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))


# The sockets through which a user's clusters on this machine can be watched.
# Their names are abstract, as Linux calls it: there is no file, and a name goes with its process.

_numbers = itertools.count(1)


class Address(NamedTuple):
    user: int
    version: str
    pid: int
    number: int
    """The cluster's number among those of its process."""
    script: str

    @property
    def name(self) -> str:
        return f"{self.script}:{self.pid}" + (f".{self.number}" if self.number > 1 else "")

    @property
    def path(self) -> bytes:
        return "/".join(["\0hpc-workers", *map(str, self)]).encode()


def listen_for_monitors() -> socket.socket:
    """Open the socket through which a cluster can be watched. Raises OSError, also where there are no such sockets."""
    if sys.platform != "linux":
        raise OSError("abstract names need Linux")
    script = "notebook" if "ipykernel" in sys.modules else os.path.basename("".join(sys.argv[:1]))
    script = re.sub(r"[^\w.-]", "_", script, flags=re.ASCII)[:30] if script not in ("", "-", "-c") else "python"
    return listen(Address(os.geteuid(), VERSION, os.getpid(), next(_numbers), script).path)


def admit_monitor(sock: socket.socket) -> socket.socket | None:
    """The connection, if it is this user's. Anybody can connect to an abstract name, so another's is closed unread."""
    if is_of_this_user(sock):
        return quiet(sock)
    sock.close()
    return None


def listed_clusters() -> list[Address]:
    """The addresses of this user's clusters here. Anybody can take such a name, so `dial_cluster` checks who has."""
    if sys.platform != "linux":
        return []
    pattern = rf" @hpc-workers/{os.geteuid()}/([\w.+-]+)/(\d+)/(\d+)/([\w.-]+)$"
    with contextlib.suppress(OSError), open("/proc/net/unix", encoding="ascii", errors="replace") as sockets:
        found = set(re.findall(pattern, sockets.read(), re.MULTILINE | re.ASCII))
        return sorted(Address(os.geteuid(), version, int(pid), int(n), script) for version, pid, n, script in found)
    return []


def dial_cluster(address: Address) -> socket.socket | None:
    """A socket to the cluster. None unless the process that the address names listens there, and is this user's."""
    return dial(address.path, address.pid)
