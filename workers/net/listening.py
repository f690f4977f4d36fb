"""Listening sockets, the addresses under which others can reach them, and whether this machine still has one."""

import contextlib
import errno
import ipaddress
import re
import socket
import struct
import sys
from typing import NamedTuple

from workers.net.addresses import LOCAL, Endpoint, format_address

# Listening sockets, and the addresses under which others can reach them. No outside host is asked.

Listen = str | int | range | tuple[str, int | range] | None
_BACKLOG = 4096
_FORMS = 'an address, an interface, a port or a range of ports, as in "10.0.0.5", "ib0", "9000-9100" or "ib0:9000-9100"'


class Binding(NamedTuple):
    place: str | None
    """The address, host name or interface to listen on. None for all interfaces."""
    ports: range

    @classmethod
    def parse(cls, listen: Listen) -> "Binding":
        place: str | None = None
        ports: int | range = 0
        if isinstance(listen, tuple):
            place, ports = listen
        elif isinstance(listen, int | range):
            ports = listen
        elif isinstance(listen, str):
            match = re.fullmatch(r"(?:(\[.+\]|[^:]*):)?([0-9]+)(?:-([0-9]+))?", listen)
            place = (match[1] if match else listen) or None
            if match:
                ports = range(int(match[2]), int(match[3] or match[2]) + 1)
        elif listen is not None:
            raise TypeError(f"listen takes {_FORMS}, not {listen!r}")
        ports = range(ports, ports + 1) if isinstance(ports, int) else ports
        if not ports or ports[0] < 0 or ports[-1] > 65535:
            raise ValueError(f"listen={listen!r} names no usable port. It takes {_FORMS}.")
        return cls(place.strip("[]") if place else None, ports)

    def open(self) -> tuple[socket.socket, list[str]]:
        """Returns the socket, and the hosts to give to those who should connect."""
        if self.place in (None, "0.0.0.0", "::"):
            return listen_on("", self.ports), [*reachable_hosts(), "127.0.0.1"]
        assert self.place is not None
        known_hosts = interfaces()
        host = next(iter(known_hosts.get(self.place, ())), self.place)
        try:
            if known_hosts.get(self.place) == []:
                raise OSError("it has no address")
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            address = min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]
            return listen_on(str(address), self.ports), [host]
        except OSError as error:
            known = "; ".join(f"{name} ({', '.join(hosts)})" for name, hosts in known_hosts.items() if hosts)
            raise OSError(f"cannot listen on {self.place}: {error}. This machine has: {known}") from error


class Port(NamedTuple):
    listener: socket.socket
    address: str
    """The address as workers are given it."""

    @classmethod
    def of(cls, listener: socket.socket, hosts: list[str]) -> "Port":
        return cls(listener, format_address(Endpoint(host, listener.getsockname()[1]) for host in hosts))


def loopback_port(ports: range | None = None) -> Port:
    return Port.of(listen_on("127.0.0.1", ports or range(1)), [LOCAL])


def listen_on(host: str, ports: range = range(1)) -> socket.socket:
    """Listen on the first free port. An empty host means every interface, IPv6 too where there is any."""
    dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in host else socket.AF_INET
    for port in ports:
        try:
            sock = socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=dual)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
        else:
            sock.setblocking(False)
            return sock
    if len(ports) == 1:
        raise OSError(f"port {ports[0]} is not free. Give Cluster(listen=) a range of ports.")
    raise OSError(f"no port from {ports[0]} to {ports[-1]} is free")


def interfaces() -> dict[str, list[str]]:
    """Addresses by interface, IPv4 first. Link-local IPv6 is left out: it needs the peer's own interface name."""
    import ifaddr

    found = {}
    for adapter in ifaddr.get_adapters(include_unconfigured=True):
        addresses = [ipaddress.ip_address(ip.ip if isinstance(ip.ip, str) else ip.ip[0]) for ip in adapter.ips]
        usable = [address for address in addresses if not (address.version == 6 and address.is_link_local)]
        found[adapter.nice_name] = [str(address) for address in sorted(usable, key=lambda address: address.version)]
    return found


def reachable_hosts() -> list[str]:
    """This machine's addresses to give to other machines: all but those of loopback."""
    hosts = (host for addresses in interfaces().values() for host in addresses)
    return [*dict.fromkeys(host for host in hosts if not ipaddress.ip_address(host).is_loopback)]


# Whether this machine is still on the network that a link used. No packet is sent to find out.

_SIOCGIFFLAGS, _IFF_RUNNING = 0x8913, 0x40
_INTERFACE_REQUEST = struct.Struct("16sH22x")


def has_left_network(own_host: str) -> bool:
    """Whether no interface has this address any more or, on Linux, the one that has it is off or unplugged."""
    address = ipaddress.ip_address(own_host)
    if address.is_loopback or (address.version == 6 and address.is_link_local):
        return False
    with contextlib.suppress(OSError):
        return not any(_is_running(name) for name, hosts in interfaces().items() if str(address) in hosts)
    return False


def _is_running(interface: str) -> bool:
    if sys.platform != "linux":
        return True
    import fcntl

    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        answer = fcntl.ioctl(sock, _SIOCGIFFLAGS, _INTERFACE_REQUEST.pack(interface.encode(), 0))
    return bool(_INTERFACE_REQUEST.unpack(answer)[1] & _IFF_RUNNING)
