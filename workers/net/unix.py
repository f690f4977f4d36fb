"""A Unix socket between two processes of one user on one Linux machine. The kernel vouches for both ends."""

import os
import socket
import struct
import sys
from typing import Any

_CREDENTIALS = struct.Struct("iII")
_BUFFER = 2 << 20
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class _Quiet(socket.socket):
    """Writing to a dead peer is an error, also in a script that has asked to be killed by SIGPIPE."""

    def send(self, data: Any, flags: int = 0, /) -> int:
        return super().send(data, flags | _NO_SIGNAL)

    def sendmsg(self, buffers: Any, /, *_: Any) -> int:
        return super().sendmsg(buffers, (), _NO_SIGNAL)


def listen(name: bytes = b"") -> socket.socket:
    """Under an abstract name, by default of the kernel's choice, so there is no file to clean up. Raises OSError."""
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
    """Its process, user and group."""
    assert sys.platform == "linux"
    return _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
