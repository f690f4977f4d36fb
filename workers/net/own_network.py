"""Whether this machine is still on the network that a link used. No packet is sent to find out."""

import contextlib
import ipaddress
import socket
import struct
import sys

from workers.net.listening import interfaces

_SIOCGIFFLAGS, _IFF_RUNNING = 0x8913, 0x40
_INTERFACE_REQUEST = struct.Struct("16sH22x")


def is_down(own_host: str) -> bool:
    """True if no interface has this address any more or, on Linux, if the one that has it is off or unplugged."""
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
