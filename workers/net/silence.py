"""Noticing that no packet at all comes from the other machine, whatever the program there is doing.

TCP's keepalive does this only while nothing waits to be sent; with data waiting, Linux tries for a quarter of an hour.
TCP_USER_TIMEOUT would shorten that, but it also ends the link to a suspended program once its buffer is full. The
kernel of such a program still answers probes, so this looks for probes and data that go unanswered instead.
"""

import asyncio
import contextlib
import math
import socket
import struct
import sys

from workers.net.link import Link

_SHORTEST_LIMIT, _LONGEST_LIMIT = 2.0, 10.0
_SECOND_LOOK = 1.0
_TCP_INFO = struct.Struct("2xBB48xII80xI")
"""Of Linux's `tcp_info`: unanswered retransmissions and probes, milliseconds since the last data and the last
acknowledgement, and the packets received."""


class Silent(TimeoutError):
    def __init__(self) -> None:
        super().__init__("no packet came")


def silence_limit(liveness: float, lease: float) -> float:
    """Seconds after which a silent link is replaced: early enough that a new one can come before either limit."""
    return max(_SHORTEST_LIMIT, min(_LONGEST_LIMIT, liveness / 4, lease / 4))


def abort_when_silent(link: Link, limit: float) -> None:
    """Other systems than Linux have only the keepalives, and their own timeouts while data waits."""
    if link.socket.family not in (socket.AF_INET, socket.AF_INET6):
        return
    idle = max(1, int(limit / 3))
    keepalive = {"TCP_KEEPIDLE": idle, "TCP_KEEPALIVE": idle, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": math.ceil(limit)}
    for name, value in keepalive.items():
        with contextlib.suppress(AttributeError, OSError):
            link.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    if sys.platform != "linux":
        return
    loop = asyncio.get_running_loop()
    timer: asyncio.Handle

    def check(packets_before: int, heard_at: float, was_unanswered: bool) -> None:
        nonlocal timer
        try:
            report = link.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        except OSError:  # it is closed
            return
        resent, probes, since_data, since_ack, packets = _TCP_INFO.unpack(report.ljust(_TCP_INFO.size, b"\0"))
        now = loop.time()
        heard_at = max(heard_at, now - min(since_data, since_ack) / 1000)
        # The probes of a full buffer are up to two minutes apart, and the answer to the last may be on its way.
        is_unanswered = bool(resent or probes)
        if (left := heard_at + limit - _SECOND_LOOK - now) > 0:
            timer = loop.call_later(left, check, packets, heard_at, False)
        elif was_unanswered and is_unanswered and packets == packets_before:
            link.reset(Silent())
        else:
            timer = loop.call_later(_SECOND_LOOK, check, packets, heard_at, is_unanswered)

    timer = loop.call_soon(check, -1, -math.inf, False)
    link.closed.add_done_callback(lambda _: timer.cancel())  # or it would keep the link in memory
