"""Noticing that no packet at all comes from the other machine, whatever the program there is doing.

TCP's keepalive does this only while nothing waits to be sent; with data waiting, Linux tries for a quarter of an hour.
TCP_USER_TIMEOUT would shorten that, but it also ends the link to a suspended program once its buffer is full. The
kernel of such a program still answers probes, and sends its own, so this counts packets instead.
"""

import asyncio
import math
import socket
import struct
import sys

from workers.net.link import Link

_LIMIT = 160.0
"""Seconds. The probes of a full buffer are up to 120 s apart, and keepalives 60 s."""
_INTERVAL = 10.0
_TCP_INFO = struct.Struct("52xII80xI")
"""Of Linux's `tcp_info`: milliseconds since the last data and the last acknowledgement, and the packets received."""


def abort_when_silent(link: Link) -> None:
    """Within three minutes of the last packet. Other systems than Linux are left to their own timeouts."""
    if sys.platform != "linux":
        return
    loop = asyncio.get_running_loop()

    def check(packets_before: int, heard_at: float) -> None:
        try:
            report = link.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        except OSError:  # it is closed
            return
        since_data, since_ack, packets = _TCP_INFO.unpack(report.ljust(_TCP_INFO.size, b"\0"))  # old kernels say less
        now = loop.time()
        heard_at = now if packets != packets_before else max(heard_at, now - min(since_data, since_ack) / 1000)
        if (left := heard_at + _LIMIT - now) > 0:
            loop.call_later(min(_INTERVAL, left), check, packets, heard_at)
        else:
            link.abort()

    check(-1, -math.inf)
