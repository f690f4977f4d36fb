"""The far host's view of the network: its addresses, and whether the driver's machine still answers."""

import contextlib
import ipaddress
import os
import socket
import sys

_IFF_UP = 1


def listen(loopback: bool) -> "tuple[socket.socket, str]":
    """A listening socket, and its address as `host:port,[v6]:port,...`."""
    hosts = [] if loopback else addresses()
    listener = socket_for(hosts)
    listener.bind(("" if hosts else "127.0.0.1", 0))
    listener.listen(socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return listener, ",".join(
        f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host in hosts or ["127.0.0.1"]
    )


def socket_for(hosts: "list[str]") -> socket.socket:
    """A socket that can listen at all of these addresses."""
    if not any(":" in host for host in hosts):
        return socket.socket()
    listener = socket.socket(socket.AF_INET6)
    listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return listener


def login_ports() -> "tuple[int, int] | None":
    """The ports of the SSH connection that started this process: ours, then the client's."""
    try:
        _, their_port, _, our_port = os.environ["SSH_CONNECTION"].split()
        return int(our_port), int(their_port)
    except (KeyError, ValueError):
        return None


def is_unanswered(our_port: int, their_port: int) -> bool:
    """Whether the kernel is sending a connection's packets again for want of an answer.

    The kernel of a suspended driver still answers, so this tells a cut link from a quiet program. Only Linux says.
    """
    ends = (f":{our_port:04X}", f":{their_port:04X}")
    unanswered = []
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as lines:
            for _, local, remote, state, _, _, retransmits, _, probes, *_ in map(str.split, lines):
                if (local[-5:], remote[-5:]) == ends and state == "01":
                    unanswered.append(int(retransmits, 16) > 0 or int(probes) > 0)
    return bool(unanswered) and all(unanswered)


def addresses() -> "list[str]":
    try:
        found = [ipaddress.ip_address(packed) for packed in _interface_addresses()]
    except ImportError:  # A Python built without ctypes.
        return [*os.environ.get("SSH_CONNECTION", "").split()[2:3], socket.gethostname()]
    usable = {
        address for address in found if not address.is_loopback and not (address.version == 6 and address.is_link_local)
    }
    return [str(address) for address in sorted(usable, key=lambda address: (address.version, address.packed))]


def _interface_addresses() -> "list[bytes]":
    """The addresses of the interfaces that are up. The driver's ifaddr need not run on a Python as old as this."""
    import ctypes

    class Interface(ctypes.Structure):
        _fields_ = (
            ("next", ctypes.c_void_p),
            ("name", ctypes.c_char_p),
            ("flags", ctypes.c_uint),
            ("address", ctypes.c_void_p),
        )

    libc = ctypes.CDLL(None)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        return []
    found = []
    pointer = first.value
    while pointer:
        interface = Interface.from_address(pointer)
        pointer = interface.next
        if interface.address and interface.flags & _IFF_UP:
            start = ctypes.string_at(interface.address, 2)
            # On the BSDs a sockaddr starts with its length.
            family = int.from_bytes(start, sys.byteorder) if sys.platform == "linux" else start[1]
            if family == socket.AF_INET:
                found.append(ctypes.string_at(interface.address + 4, 4))
            elif family == socket.AF_INET6:
                found.append(ctypes.string_at(interface.address + 8, 16))
    libc.freeifaddrs(first)
    return found
