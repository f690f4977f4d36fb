"""Keeps the relay's mux connected to the driver, and ends the relay when the driver is gone for good."""

import asyncio
import os
import socket
from typing import TYPE_CHECKING

from managers.remote.relay.channel import Deadline
from managers.remote.relay.door import RelayPort
from managers.remote.relay.mux import beat_interval
from managers.remote.relay.resumable import GOODBYE, Garbled

if TYPE_CHECKING:
    from managers.remote.relay.channel import DriverConnection
    from managers.remote.relay.mux import Message, Mux

_QUIET_BEATS = 2
"""The missed heartbeats after which the driver may be looking for the relay from another machine."""


class Uplink:
    """The relay's link to the driver. The end of a connection looks the same whether the driver or the network died.

    So with a lease the relay always waits. A driver that dies leaves a program behind that comes to say goodbye.
    A lease that is only for the relay's connections ends with the last of them, as there is nothing to come back to.
    """

    def __init__(self, mux: "Mux", channel: "DriverConnection", silence: float) -> None:
        self._loop = asyncio.get_event_loop()
        self._mux, self._channel, self._silence = mux, channel, silence
        self._lease = 0.0
        self._is_for_connections = self._had_connections = False
        self._door: RelayPort | None = None
        self._deadline = Deadline(self._is_cut_off, silence)
        self._use(channel)
        self._beat(0)

    def open_door(self, key: str) -> "Message":
        self._door = RelayPort(key, self._admit)
        return {"machine": socket.gethostname(), "hosts": self._door.hosts, "port": self._door.port}

    def hold(self, lease: float, is_for_connections: bool) -> None:
        self._lease, self._is_for_connections = lease, is_for_connections
        self._deadline.cancel()
        self._deadline = Deadline(self._is_cut_off, lease or self._silence)

    def _is_cut_off(self) -> bool:
        return self._channel.is_cut_off()

    def _admit(self, channel: "DriverConnection") -> None:
        """Accept a new connection. The old one may yet recover, so it stays in use until the driver speaks on this."""
        opening = bytearray()

        def listen(data: bytes) -> None:
            opening.extend(data)
            if opening.startswith(GOODBYE):
                os._exit(0)
            if len(opening) >= len(GOODBYE):
                self._channel.close()
                self._use(channel)
                self._feed(bytes(opening))

        channel.on_data = listen

    def _use(self, channel: "DriverConnection") -> None:
        self._channel = channel
        channel.on_data, channel.on_end = self._feed, self._disconnect
        self._mux.line.connect(channel.write)

    def _feed(self, data: bytes) -> None:
        try:
            self._mux.feed(data)
        except Garbled:  # A connection that the driver gave up long ago has only now delivered its count.
            self._channel.close()
            self._disconnect()

    def _disconnect(self) -> None:
        if not self._lease:
            os._exit(0)
        self._mux.line.disconnect()
        self._had_connections = bool(self._mux.streams)
        self._adjust_door(0)

    def _beat(self, missed: int) -> None:
        if self._channel.closed and self._is_for_connections and self._had_connections and not self._mux.streams:
            os._exit(0)
        missed = 0 if self._mux.beat() else missed + 1
        self._adjust_door(missed)
        self._loop.call_later(beat_interval(self._silence), self._beat, missed)

    def _adjust_door(self, missed: int) -> None:
        if self._door is not None:
            self._door.open_to_network(self._channel.closed or missed >= _QUIET_BEATS)
